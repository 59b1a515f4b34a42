"""How a process ends: one message, and a status that a supervisor can act on."""

import json
import os
import signal
import sys
import time
import traceback
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NoReturn

from xla_mlm.errors import PeerLost, Stopped, UserError

FAILED = 1
MISTAKE = 2
STOPPED = 75  # EX_TEMPFAIL: run the same command again.
REPORTS_VARIABLE = "XLA_MLM_REPORTS"  # The folder in which a launcher collects its replicas' endings.


@dataclass(frozen=True)
class Ending:
    status: int
    message: str
    secondary: bool = False  # Caused by another replica's ending.


def ending_of(error: BaseException) -> Ending:
    if isinstance(error, UserError):
        return Ending(MISTAKE, f"Error: {error}")
    if isinstance(error, Stopped):
        return Ending(STOPPED, str(error))
    if isinstance(error, PeerLost):
        return Ending(FAILED, f"Error: {error}", secondary=True)
    if isinstance(error, KeyboardInterrupt):
        return Ending(128 + signal.SIGINT, "Interrupted.")
    if isinstance(error, SystemExit):
        code = error.code or 0
        return Ending(code, "") if isinstance(code, int) else Ending(FAILED, str(code))
    return Ending(FAILED, "".join(traceback.format_exception(error)).rstrip())


def report(ending: Ending) -> None:
    """To the launcher, which shows only the first; without one, to the terminal."""
    if folder := os.environ.get(REPORTS_VARIABLE):
        path = Path(folder) / f"{time.monotonic_ns():020}-{os.getpid()}"
        path.write_text(json.dumps(asdict(ending)))
        path.rename(path.with_suffix(".json"))
        return
    if os.environ.get("LOCAL_RANK", "0") != "0":
        if ending.status == STOPPED:
            return
        # torchrun ends this process if the first one fails too, so the same message is shown once.
        time.sleep(3)
    print(ending.message, file=sys.stderr, flush=True)


def read_reports(folder: Path) -> list[Ending]:
    return [Ending(**json.loads(path.read_text())) for path in sorted(folder.glob("*.json"))]


def end_process(error: BaseException) -> NoReturn:
    """At once, from any thread: the others may be waiting for a replica that will never answer."""
    ending = ending_of(error)
    report(ending)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(ending.status)
