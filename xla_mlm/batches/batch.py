"""A batch, as a pure function of (row plan, settings, seed, epoch, places in the epoch)."""

from dataclasses import dataclass

import numpy as np

from xla_mlm.batches import keys
from xla_mlm.batches.keys import Purpose
from xla_mlm.batches.masking import Masking, mask
from xla_mlm.batches.plan import RowPlan
from xla_mlm.batches.ragged import running_total, unroll
from xla_mlm.corpus.vocabulary import Vocabulary

# input_ids, segment_ids, positions  [rows, block_size]  segment 0 is padding; positions restart in each segment
# target_positions, labels, groups   [rows, slots]       an empty slot has the label NO_TARGET
# row_keys                           [rows]              what dropout is drawn from
Batch = dict[str, np.ndarray]

NO_TARGET = -100
# Evaluation sums its loss by group of documents, so that two evaluations can be compared in pairs.
GROUPS = 2048
_SLOT_MULTIPLE = 8  # A TPU lays rows out in eights, so fewer would cost the same.


@dataclass(frozen=True)
class BatchMaker:
    plan: RowPlan
    vocabulary: Vocabulary
    masking: Masking | None  # None predicts each next token.
    seed: int | None  # None is for evaluation: rows in order, and the same masks in every run.
    sparse: bool = True  # Otherwise every position is a slot.

    @property
    def slots(self) -> int:
        block_size = self.plan.layout.block_size
        if self.masking is None or not self.sparse:
            return block_size
        return slots_for(self.plan.most_targets(self.masking.probability), block_size)

    def make(self, epoch: int, places: np.ndarray) -> Batch:
        """The rows at these ascending places of the epoch. Places past its end give rows with no targets."""
        run_key = keys.key(0) if self.seed is None else keys.key(1, self.seed, epoch)
        rows = places[places < len(self.plan)]
        if self.seed is not None:
            rows = keys.shuffled(rows, len(self.plan), keys.key(run_key, Purpose.SHUFFLE))
        segments = self.plan.segments(rows, keys.key(run_key, Purpose.CROP))
        tokens = segments.tokens.astype(np.int32)
        if self.masking is None:
            seen, targets = tokens, None
        else:
            segment_keys = keys.key(run_key, Purpose.MASK, segments.documents, segments.starts)
            seen, targets = mask(tokens, segments.lengths, segment_keys, self.masking, self.vocabulary)

        block_size = self.plan.layout.block_size
        batch, cells = lay_out(seen, segments.lengths, segments.rows, (len(places), block_size), self.vocabulary)
        if targets is None:
            segment_ids = batch["segment_ids"]
            row, column = np.nonzero((segment_ids[:, :-1] == segment_ids[:, 1:]) & (segment_ids[:, 1:] > 0))
            labels = batch["input_ids"][row, column + 1]
        else:
            row, column = np.divmod(cells[targets], block_size)
            labels = tokens[targets]
        slots = self.slots
        slot = column if slots == block_size else running_total(np.ones_like(row), row)
        segment = np.searchsorted(segments.rows, row) + batch["segment_ids"][row, column] - 1
        for name, values, empty in (
            ("target_positions", column, 0),
            ("labels", labels, NO_TARGET),
            ("groups", segments.documents[segment] % GROUPS, 0),
        ):
            batch[name] = np.full((len(places), slots), empty, np.int32)
            batch[name][row, slot] = values
        batch["row_keys"] = keys.key(run_key, Purpose.DROPOUT, places).astype(np.int32)
        return batch


def slots_for(targets: int, block_size: int) -> int:
    return min(block_size, -(-targets // _SLOT_MULTIPLE) * _SLOT_MULTIPLE)


def lay_out(
    tokens: np.ndarray, lengths: np.ndarray, rows: np.ndarray, shape: tuple[int, int], vocabulary: Vocabulary
) -> tuple[Batch, np.ndarray]:
    """Put segments, with their special tokens, into their (sorted) rows. Also return each token's flat cell."""
    prefix, suffix = vocabulary.prefix, vocabulary.suffix
    sizes = lengths + len(prefix) + len(suffix)
    begins = rows * shape[1] + running_total(sizes, rows)
    input_ids = np.full(shape, vocabulary.pad_id, np.int32)
    segment_ids, positions = np.zeros(shape, np.int32), np.zeros(shape, np.int32)

    segment, position = unroll(sizes)
    cells = begins[segment] + position
    segment_ids.ravel()[cells] = running_total(np.ones_like(rows), rows)[segment] + 1
    positions.ravel()[cells] = position
    cells = cells[(position >= len(prefix)) & (position < (lengths + len(prefix))[segment])]
    input_ids.ravel()[cells] = tokens
    for offset, special in enumerate(prefix):
        input_ids.ravel()[begins + offset] = special
    for offset, special in enumerate(suffix, -len(suffix)):
        input_ids.ravel()[begins + sizes + offset] = special
    return {"input_ids": input_ids, "segment_ids": segment_ids, "positions": positions}, cells
