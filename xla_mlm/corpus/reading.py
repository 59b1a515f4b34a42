"""A corpus as a stream of blocks or of documents, whatever its files' formats."""

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa

from xla_mlm.corpus.documents import Block, Documents
from xla_mlm.corpus.formats import fasta, text
from xla_mlm.corpus.settings import CorpusSettings
from xla_mlm.corpus.sources import File, find_files
from xla_mlm.corpus.streams import Stream, plain_text, wide_encoding
from xla_mlm.errors import UserError


class Document(NamedTuple):
    id: str
    text: str
    is_fasta: bool


def read_documents(settings: CorpusSettings) -> Iterator[Document]:
    for file in find_files(settings.sources):
        for block in read_file(file, settings):
            found = block.parse()
            assert isinstance(found, Documents)
            for name, written in zip(found.names(), found.texts.to_pylist(), strict=True):
                yield Document(name, written, found.is_fasta)


def read_file(file: File, settings: CorpusSettings) -> Iterator[Block]:
    with file.open() as opened:
        stream = Stream(opened, file.name)
        position = 0
        for block in _read_text(stream):
            yield dataclasses.replace(block, source=file.name, size=stream.position - position)
            position = stream.position


def _read_text(stream: Stream) -> Iterator[Block]:
    name = stream.name
    chunks = plain_text(stream, wide_encoding(stream.head), name)
    head = next(chunks)
    chunks = itertools.chain([head], chunks)
    head = head.removeprefix(b"\xef\xbb\xbf")
    if not stream.head:
        return iter([Block(lambda: Documents(pa.array([], pa.large_string()), list, Counter(empty_files=1)))])
    if 0 in head[:1024]:
        raise UserError(f"{name} is a binary file, not a corpus. Give text or FASTA.")
    bare = re.sub(r"\.(gz|bgz|zst|zstd|bz2|xz)$", "", name.lower())
    if fasta.looks_like(head, bare.endswith(fasta.SUFFIXES)):
        return fasta.read(chunks, name)
    return text.read(chunks, name)
