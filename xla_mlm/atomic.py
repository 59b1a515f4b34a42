"""A command's output file, which appears whole or not at all."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from xla_mlm.errors import UserError


def check_output(name: str, inputs: Iterable[str] = ()) -> Path:
    """Refuse, before any work is done, an output that cannot or must not be written."""
    if "://" in name:
        raise UserError(f"--output must be a local file. Write one, then copy it to {name}.")
    path = Path(name).expanduser()
    if name.endswith("/") or (path.exists() and not path.is_file()):
        raise UserError(f"{name} is a folder or a device. Give --output the name of a file.")
    if path.exists() and any(os.path.exists(source) and path.samefile(source) for source in inputs):
        raise UserError(f"{name} is an input of this command, and would be overwritten. Choose another --output.")
    return path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield an empty hidden file, which takes the place of `path` unless an error comes first."""
    target = path.resolve()
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror or error}. Make room there, or choose another place."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
