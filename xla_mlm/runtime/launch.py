"""Works out which processes `xla_spawn.py` starts on this host."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from xla_mlm import console
from xla_mlm.errors import UserError
from xla_mlm.runtime.accelerators import DESCRIPTIONS, choose_accelerator, devices_present, note_left_overs, tpu_chips
from xla_mlm.runtime.endings import Ending
from xla_mlm.runtime.replica import CORES_VARIABLE
from xla_mlm.runtime.supervisor import supervise

MEETING_VARIABLE = "XLA_MLM_MEETING"  # On one host replicas meet at a file, so that no port can be taken.
DEFAULT_PORT = 29500
_STAND_IN_CORES = 2  # Processes on a CPU check a job and do not speed it up, so more would only cost memory.


@dataclass(frozen=True)
class Launch:
    argv: list[str]  # The script and its arguments.
    accelerator: str = "auto"
    cores: int | None = None
    hosts: int = 1
    host: int = 0
    master_addr: str | None = None
    master_port: int = DEFAULT_PORT


def launch(settings: Launch) -> Ending:
    accelerator = choose_accelerator(settings.accelerator)
    note_left_overs()
    with tempfile.TemporaryDirectory(prefix="xla-mlm-") as scratch:
        on_one_host = {MEETING_VARIABLE: f"file://{scratch}/meeting", "MASTER_ADDR": "127.0.0.1"}
        if accelerator == "tpu":
            mode, environments = _on_tpu(settings, on_one_host)
        else:
            mode, environments = accelerator, _without_tpu(settings, accelerator, on_one_host)
        return supervise([mode, *settings.argv], [*environments], Path(scratch))


def check_cores(asked: int, on_host: int, in_all: int) -> None:
    """In 2020 `--num_cores 8` meant a whole host, even in a pod. PJRT can use one core or all of them."""
    if asked > in_all:
        raise UserError(f"--num_cores {asked}, but this TPU has {in_all}. Leave --num_cores out to use them all.")
    if asked not in (on_host, in_all):
        raise UserError(f"--num_cores {asked}, but PJRT uses 1 core or all {on_host} of each host. Leave it out.")


def _on_tpu(settings: Launch, on_one_host: dict[str, str]) -> tuple[str, list[dict[str, str]]]:
    from torch_xla._internal import tpu

    if settings.hosts != 1 or settings.master_addr:
        raise UserError("On a TPU the hosts are detected. Leave --nnodes, --node_rank and --master_addr out.")
    hosts = tpu.num_tpu_workers()
    if settings.cores == 1 and hosts == 1:
        return "tpu", [{"RANK": "0", "WORLD_SIZE": "1"}]
    console.say(f"Starting a replica on each core of this host's {tpu_chips()} TPU chips.")
    environment = on_one_host if hosts == 1 else {"MASTER_PORT": str(settings.master_port)}
    # Only the runtime knows how many cores a chip shows, so the replicas check the number.
    return "torch_xla", [environment | {CORES_VARIABLE: str(settings.cores or "")}]


def _without_tpu(settings: Launch, accelerator: str, on_one_host: dict[str, str]) -> list[dict[str, str]]:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if accelerator == "cuda":
        gpus = devices_present("cuda")
        if (settings.cores or 0) > gpus:
            raise UserError(f"--num_cores {settings.cores}, but this host has {gpus} GPUs. Leave --num_cores out.")
        count = settings.cores or gpus
    else:
        count = settings.cores or _STAND_IN_CORES
    if not 0 <= settings.host < settings.hosts:
        raise UserError(f"--node_rank {settings.host} is not among --nnodes {settings.hosts}. Count hosts from 0.")
    if settings.hosts > 1 and not settings.master_addr:
        raise UserError("Several hosts need --master_addr: the address of the one with --node_rank 0.")
    meeting = {"MASTER_ADDR": settings.master_addr or "", "MASTER_PORT": str(settings.master_port)}
    reason = "No TPU here: starting" if settings.accelerator == "auto" else "Starting"
    console.say(f"{reason} {count} process{'es' * (count > 1)} ({DESCRIPTIONS[accelerator]}), joined by gloo.")
    common = (on_one_host if settings.hosts == 1 else meeting) | {
        "WORLD_SIZE": str(count * settings.hosts),
        "LOCAL_WORLD_SIZE": str(count),
        "GROUP_RANK": str(settings.host),
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, cpus // count))),
        "CPU_NUM_DEVICES": "1",
    }
    return [common | {"RANK": str(settings.host * count + local), "LOCAL_RANK": str(local)} for local in range(count)]
