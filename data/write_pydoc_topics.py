"""Write the Python language reference that ships with the interpreter, one paragraph a line.

It is real text that every machine has. Copyright Python Software Foundation, under the PSF licence.
"""

import re
import sys
from pathlib import Path
from pydoc_data.topics import topics

SHORTEST = 8  # Words. Shorter paragraphs are headings and grammar rules.


def main(target: Path) -> None:
    paragraphs = (" ".join(part.split()) for _, text in sorted(topics.items()) for part in re.split(r"\n\s*\n", text))
    # Topics repeat each other's paragraphs, and tables are mostly rules.
    prose = dict.fromkeys(part for part in paragraphs if len(part.split()) >= SHORTEST and "+--" not in part)
    partial = target.with_suffix(".partial")
    partial.write_text("".join(f"{paragraph}\n" for paragraph in prose), encoding="utf-8")
    partial.replace(target)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
