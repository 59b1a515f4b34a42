"""Tables that are read whole, as spreadsheets save them, and tables that are written for spreadsheets."""

import codecs
import contextlib
import csv
import itertools
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from xla_mlm import console
from xla_mlm.atomic import replacing
from xla_mlm.corpus import notes, sources
from xla_mlm.corpus.formats import delimited
from xla_mlm.corpus.formats.columns import folded
from xla_mlm.corpus.settings import CorpusSettings
from xla_mlm.corpus.streams import Stream, plain_text, wide_encoding
from xla_mlm.errors import UserError

_FORMULA = re.compile(r"\s*[-+=@]")
# Signed numbers in any locale's spelling, and bare signs such as - for "not measured".
_HARMLESS = re.compile(r"\s*[-+]+\s*|\s*[-+]([\d.,'\s]+(e[-+]?\d+)?\s*%?|inf|infinity|nan)\s*", re.IGNORECASE)


@dataclass(frozen=True)
class Table:
    name: str
    header: list[str]
    column: int  # The one that was asked for.
    rows: dict[int, list[str]]  # By line number, each as wide as the header.
    has_mark: bool  # Whether the file began with a byte-order mark, as those of spreadsheets do.


def read_table(source: str, column: str, flag: str) -> Table:
    """`flag` is how the user names another column."""
    file, *others = sources.find_files(CorpusSettings((source,)))
    if others:
        raise UserError(f"{source} names {len(others) + 1} files. Name one table.")
    name = file.path
    with sources.open_source(file) as opened:
        stream = Stream(opened, name)
        if stream.head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1")):
            raise UserError(f"{name} is a workbook or another binary file. Save the table as CSV.")
        encoding = wide_encoding(stream.head)
        text = b"".join(plain_text(stream, encoding, name))
    titles, records = delimited.whole_table(text, name, column)
    header = records[0][1] if records else []
    places = [place for place, cell in enumerate(header) if folded(cell) == folded(column)]
    if len(places) != 1:
        listed = f" Its columns are: {', '.join(repr(cell[:40]) for cell in header[:20])}." if header else ""
        problem = "more than one column" if places else "no header row with a column"
        raise UserError(f"{name} has {problem} {column!r}.{listed} Name the column with {flag}.")

    counts, rows = Counter(title_lines=titles), {}
    for line, row in records[1:]:
        if "".join(row[len(header) :]).strip():
            raise UserError(
                f"{name}, line {line:,}: the header has {len(header)} cells, and this row {len(row)}. Put quotation "
                "marks round a cell that holds the delimiter."
            )
        if row == header:
            counts["repeated_headers"] += 1
        elif "".join(row).strip():
            rows[line] = list(itertools.islice(itertools.chain(row, itertools.repeat("")), len(header)))
    for note in notes.describe(counts):
        console.say(f"{name}: {note}")
    return Table(name, header, places[0], rows, bool(encoding) or text.startswith(codecs.BOM_UTF8))


@contextlib.contextmanager
def table_writer(
    path: Path | None, header: Sequence[str], with_mark: bool = False
) -> Iterator[Callable[[Sequence[object]], None]]:
    """Yield a function that writes a row: to `path`, with tabs if it is named .tsv, or else to standard output."""
    guarded = 0

    def cell(value: object) -> object:
        nonlocal guarded
        if isinstance(value, str) and _FORMULA.match(value) and not _HARMLESS.fullmatch(value):
            guarded += 1
            return f"'{value}"
        return f"{value:.6f}" if isinstance(value, float) else value

    with contextlib.ExitStack() as stack:
        file, delimiter = sys.stdout, "\t" if path and path.suffix.lower() in (".tsv", ".tab") else ","
        if path:
            partial = stack.enter_context(replacing(path))
            file = stack.enter_context(partial.open("w", encoding="utf-8-sig" if with_mark else "utf-8", newline=""))
        writer = csv.writer(file, delimiter=delimiter, lineterminator="\n")
        waiting = [header]  # Until there is a row, so that an early error leaves standard output empty.

        def write(row: Sequence[object]) -> None:
            with tqdm.external_write_mode(file):  # On a terminal, the progress bar makes way.
                writer.writerows(map(cell, each) for each in (*waiting, row))
                file.flush()
            waiting.clear()

        yield write
    if guarded:
        console.say(f"Cells that a spreadsheet would run as formulas, now with ' before them: {guarded:,}.")
