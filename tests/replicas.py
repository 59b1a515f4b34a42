"""Starts replicas as torchrun and xla_spawn.py do, but from the fork server, which spares each its imports."""

import socket
import tempfile
import time

from processes import Forked


def start_replicas(count, function, *arguments, env=None):
    meeting = f"file://{tempfile.mkdtemp()}/meeting"
    common = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "XLA_MLM_MEETING": meeting, **(env or {})}
    ranks = [{"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]
    return [Forked(function, *arguments, env=common | rank) for rank in ranks]


def on_replicas(count, function, *arguments, env=None):
    return [replica.wait() for replica in start_replicas(count, function, *arguments, env=env)]


def train_main(argv):
    from xla_mlm.cli.main import main

    main(["train", *argv])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return found
