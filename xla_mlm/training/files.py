"""Writes that a kill or a full disk cannot leave half done."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError

from xla_mlm.errors import UserError

PARTIAL = ".partial"


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"Could not write {path}: {error}. Earlier checkpoints are whole. Free some space or mend the folder's "
            "permissions, and run the same command again."
        ) from error


def flush(path: Path) -> None:
    """A preempted VM loses whatever is still in memory."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        # Some network and FUSE file systems cannot flush a folder.
        with contextlib.suppress(OSError) if path.is_dir() else contextlib.nullcontext():
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_whole(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}{PARTIAL}")
    with writing(path):
        partial.write_text(text, encoding="utf-8")
        flush(partial)
        partial.replace(path)


def write_json(path: Path, value: object) -> None:
    write_whole(path, json.dumps(value, indent=2) + "\n")


@contextlib.contextmanager
def scratch_folder(path: Path) -> Iterator[Path]:
    """An empty folder beside `path`, in which to make it. What is left there is removed."""
    partial = path.with_name(f".{path.name}{PARTIAL}")
    try:
        with writing(path):
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            yield partial
    finally:
        shutil.rmtree(partial, ignore_errors=True)
