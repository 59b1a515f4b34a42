"""The record of a token cache: what it was made from, and which shards are finished."""

from __future__ import annotations

import json
import uuid
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from xla_mlm.corpus import storage
from xla_mlm.errors import UserError

FORMAT_VERSION = 1
LEDGER = "xla_mlm_cache.json"
LENGTHS = "lengths.int32"
HASHES = "hashes.uint64"


@dataclass
class Ledger:
    key: str  # Of the input, tokenizer and settings: work is resumed or reused only under the same key.
    tokenizer_name: str
    tokenizer_fingerprint: str
    id_type: str
    rare_residues_to_x: bool = False
    shard_documents: list[int] = field(default_factory=list)
    blocks: int = 0  # How many blocks of the input the finished shards hold.
    counts: Counter[str] = field(default_factory=Counter)
    fingerprint: str | None = None  # Set last: a cache without one is unfinished.

    @classmethod
    def read(cls, directory: Path | str) -> Ledger | None:
        values = read_versioned(f"{directory}/{LEDGER}", FORMAT_VERSION)
        if values is None:
            return None
        try:
            values["counts"] = Counter(values["counts"])
            return cls(**values)
        except (KeyError, TypeError) as error:
            raise UserError(f"{directory}/{LEDGER} is damaged. Delete its folder and make it again.") from error

    def write(self, directory: Path) -> None:
        counts = {key: int(count) for key, count in self.counts.items() if count}
        write_json(directory / LEDGER, {"format_version": FORMAT_VERSION} | vars(self) | {"counts": counts})


def shard_name(index: int) -> str:
    return f"data-{index:05d}.arrow"


def read_versioned(path: str, newest: int) -> dict[str, Any] | None:
    """A JSON file's values without `format_version`, or None if there is no such file."""
    values = storage.read_json(path)
    if values is None:
        return None
    version = values.pop("format_version", None)
    if not isinstance(version, int):
        raise UserError(f"{path} is damaged: it has no format version. Delete its folder and make it again.")
    if version > newest:
        raise UserError(
            f"{path} has format version {version}, and this xla-mlm reads up to {newest}. "
            "Upgrade xla-mlm, or prepare the corpus again."
        )
    return values


def write_json(path: Path, values: object) -> None:
    """Replace the file in one step, so that a reader never sees half of it."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    partial.write_text(json.dumps(values))
    partial.replace(path)
