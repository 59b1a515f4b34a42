"""Texts -> token ids, without special tokens round them, by the fastest route that gives the tokenizer's own ids."""

from __future__ import annotations

import itertools
import json
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from xla_mlm.corpus.documents import Tokens
from xla_mlm.corpus.residues import FIRST_SPECIAL, ResidueRule
from xla_mlm.corpus.vocabulary import Vocabulary, backend_state, id_type, residue_ids
from xla_mlm.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Encoder:
    """The one way from text to ids, for the cache and for inference alike. Threads may share one."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, rare_residues_to_x: bool = False) -> None:
        self.vocabulary = Vocabulary.of(tokenizer)
        self.name: str = tokenizer.name_or_path or type(tokenizer).__name__
        self.unknown_id: int | None = tokenizer.unk_token_id
        self.id_type = id_type(self.vocabulary.size)
        self.rare_residues_to_x = rare_residues_to_x
        self._tokenizer = tokenizer
        self._backend: Any = None
        state = backend_state(tokenizer)
        # What the fingerprint's probes could miss, but a cache must not.
        self.rules = json.dumps([state.get(part) for part in ("normalizer", "pre_tokenizer", "added_tokens")])
        if residues := residue_ids(tokenizer):
            self._rule = ResidueRule("".join(residues), rare_residues_to_x, tokenizer.all_special_tokens)
            self._table = np.zeros(256, self.id_type)
            self._table[ord("X")] = self.unknown_id or 0
            self._table[[ord(letter) for letter in residues]] = list(residues.values())
            for i, token in enumerate(self._rule.special_tokens):
                self._table[FIRST_SPECIAL + i] = tokenizer.convert_tokens_to_ids(token)
            return
        self._rule = ResidueRule(rare_to_x=rare_residues_to_x)
        if state:
            from tokenizers import Tokenizer

            # A copy, since the original keeps whatever truncation and padding it was last called with.
            self._backend = Tokenizer.from_str(json.dumps(state | {"truncation": None, "padding": None}))
            self._backend.encode_special_tokens = tokenizer.split_special_tokens

    def __call__(self, texts: Sequence[str], is_fasta: bool = False) -> list[np.ndarray]:
        """One array of ids for each text. A special token that is written out, such as <mask>, gives its id."""
        return [ids.astype(np.int64) for ids in self.encode(pa.array(texts, pa.large_string()), is_fasta).split()]

    def encode(
        self, texts: pa.LargeStringArray, is_fasta: bool = False, advance: Callable[[float], object] | None = None
    ) -> Tokens:
        """`advance` is told of each share of the work that is done, where that takes long."""
        if self.vocabulary.is_protein:
            return self._encode_residues(texts, is_fasta)
        counts: Counter[str] = Counter()
        if is_fasta:
            texts, counts = self._rule.clean(texts)
        elif self.rare_residues_to_x and len(texts):
            raise UserError(
                f"--rare_residues_to_x is for proteins, but the corpus is not FASTA and {self.name} is not a "
                "vocabulary of residues. Leave the flag out."
            )
        rows = self._tokenise(texts.to_pylist())
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        return Tokens(np.fromiter(itertools.chain.from_iterable(rows), self.id_type, lengths.sum()), lengths, counts)

    def _encode_residues(self, texts: pa.LargeStringArray, is_fasta: bool) -> Tokens:
        letters, offsets, counts = self._rule.apply(texts)
        if not is_fasta:  # Prose is made of residues' letters too, but is full of O and B. See `notes`.
            counts["unlikely_residues"] = sum(letters.count(letter) for letter in b"OB" if letter in letters)
            counts["unlikely_residues"] += counts["unknown_residues"] + counts["rare_residues"] + counts["digits"]
        if self.id_type.itemsize == 1:
            ids = np.frombuffer(letters.translate(self._table.tobytes()), np.uint8)
        else:
            ids = self._table[np.frombuffer(letters, np.uint8)]
        return Tokens(ids, np.diff(offsets), counts)

    def _tokenise(self, texts: list[str]) -> list[list[int]]:
        if self._backend is not None:
            return [row.ids for row in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        return [self._tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in texts]
