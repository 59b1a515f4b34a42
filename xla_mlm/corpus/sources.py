"""From what the user named to a list of files, and to what identifies their content."""

import contextlib
import glob
import json
import os
import stat
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import xxhash

from xla_mlm import console
from xla_mlm.corpus.ledger import write_json
from xla_mlm.errors import UserError

# File times are coarse: a file this fresh could change again without its times changing.
_SETTLED_NANOSECONDS = 2 * 10**9


@dataclass(frozen=True)
class File:
    path: str
    size: int | None  # None for a pipe.

    @property
    def name(self) -> str:
        return "standard input" if self.path == "-" else self.path

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        if self.path == "-":
            yield sys.stdin.buffer
            return
        with contextlib.ExitStack() as stack:
            try:
                file = stack.enter_context(open(self.path, "rb"))
            except OSError as error:
                raise UserError(f"Cannot read {self.path}: {error.strerror}. Check its permissions.") from error
            yield file

    def identity(self, memo_folder: Path) -> str | None:
        """A digest of the content; None for a pipe. An untouched file is read only the first time."""
        if self.size is None:
            return None
        status = os.stat(self.path)
        stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
        memo = memo_folder / f"{xxhash.xxh3_128_hexdigest(os.fsencode(os.path.realpath(self.path)))}.json"
        with contextlib.suppress(OSError, ValueError):
            known_stamp, known_digest = json.loads(memo.read_bytes())
            if known_stamp == stamp:
                return known_digest
        is_settled = time.time_ns() - status.st_ctime_ns > _SETTLED_NANOSECONDS
        digest = xxhash.xxh3_128()
        with self.open() as file, console.progress(f"Checking {self.path}", self.size, "B") as advance:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
                advance(len(chunk))
        if is_settled:
            memo_folder.mkdir(parents=True, exist_ok=True)
            write_json(memo, [stamp, digest.hexdigest()])
        return digest.hexdigest()


def find_files(sources: Sequence[str]) -> list[File]:
    """Sources keep their order; the files of one folder or pattern are sorted by name."""
    if not sources:
        raise UserError("No corpus was named. Pass --train_file or --dataset_name.")
    return [file for source in sources for file in _expand(source)]


def _expand(source: str) -> list[File]:
    if source == "-":
        return [File(source, None)]
    path = os.path.expanduser(source)
    if os.path.exists(path):
        return _under(path)
    if matches := sorted(glob.glob(path, recursive=True)):
        return list(dict.fromkeys(file for match in matches for file in _under(match)))
    raise UserError(f"{'No file matches' if glob.has_magic(source) else 'There is no file'} {source}. Check the path.")


def _under(path: str) -> list[File]:
    status = os.stat(path)
    if not stat.S_ISDIR(status.st_mode):
        return [File(path, status.st_size if stat.S_ISREG(status.st_mode) else None)]
    found = sorted(p for p in glob.glob(os.path.join(glob.escape(path), "**"), recursive=True) if os.path.isfile(p))
    if not found:
        raise UserError(f"The folder {path} holds no files. Check the path.")
    return [File(p, os.path.getsize(p)) for p in found]
