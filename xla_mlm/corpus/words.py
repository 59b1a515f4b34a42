"""Tokenising each distinct word of a block once. A megabyte of prose has about ten words for each distinct one."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from xla_mlm.corpus.documents import flatten, offsets_of, unflatten

# For each pre-tokenizer that ends a word before a space, the normalizers that cannot undo that.
_PER_CHARACTER = {"BertNormalizer", "NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents"}
_HARMLESS_NORMALIZERS = {
    "BertPreTokenizer": _PER_CHARACTER,
    "Whitespace": _PER_CHARACTER,
    "WhitespaceSplit": _PER_CHARACTER,
    "ByteLevel": {"NFC", "Lowercase"},  # It keeps spaces, so nothing may add one or remove what lies between two.
}
# The last byte, in UTF-8, of each character that is or may count as white space.
_LAST_BYTES_OF_SPACES = [*range(0x21), *range(0x80, 0x8B), 0x8E, 0x9F, 0xA0, 0xA8, 0xA9, 0xAF]


def words_stand_alone(state: dict[str, Any]) -> bool:
    """Whether, by its tokenizer.json, a tokenizer gives a word the same ids whatever surrounds it."""
    splitter, normalizer = state.get("pre_tokenizer") or {}, state.get("normalizer")
    steps = normalizer.get("normalizers", [normalizer]) if normalizer else []
    harmless = _HARMLESS_NORMALIZERS.get(splitter.get("type", ""))
    return (
        harmless is not None
        and all(step["type"] in harmless for step in steps)
        and splitter.get("use_regex", True)
        and not state["model"].get("dropout")
        and not any(token["rstrip"] or re.search(r"\S\s", token["content"]) for token in state["added_tokens"])
    )


def encode_by_word(
    texts: pa.LargeStringArray, encode: Callable[[pa.LargeStringArray], tuple[np.ndarray, np.ndarray]]
) -> tuple[np.ndarray, np.ndarray]:
    """What `encode(texts)` would give: the joined ids, and each text's length. A word keeps the spaces before it."""
    data, offsets = flatten(texts)
    codes = np.frombuffer(data, np.uint8)
    spaces = np.flatnonzero(codes[1:] == ord(" ")) + 1
    is_start = np.zeros(len(data) + 1, bool)
    is_start[spaces[~np.isin(codes[spaces - 1], _LAST_BYTES_OF_SPACES, kind="table")]] = True
    is_start[offsets] = True
    starts = np.flatnonzero(is_start)
    words = unflatten(data, starts).dictionary_encode()
    ids, lengths = encode(words.dictionary)
    spread = pa.LargeListArray.from_arrays(offsets_of(lengths), ids).take(words.indices)
    return spread.values.to_numpy(), np.diff(spread.offsets.to_numpy()[np.searchsorted(starts, offsets)])
