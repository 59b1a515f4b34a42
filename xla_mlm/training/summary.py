"""What a run says about its data before it starts, and what would serve it better."""

import numpy as np

from xla_mlm.batches.padding import padding_of_histogram
from xla_mlm.batches.plan import RowPlan
from xla_mlm.console import count

_LAYOUTS = {"line_by_line": "one document a row", "packed": "packed", "joined": "documents joined"}
_WORTH_A_TIP = 1.25  # A speed-up.
_MUCH_CUT = 0.05
_COVERED = 0.99


def describe(title: str, plan: RowPlan) -> str:
    totals, layout = plan.totals, plan.layout
    lost = "left out of each epoch by cropping" if layout.long_documents == "crop" else "lost to truncation"
    return (
        f"{title}: {count(totals.documents, 'document')}, {count(totals.tokens, 'token')}, in "
        f"{count(totals.rows, 'row')} of {layout.block_size} ({_LAYOUTS[layout.kind]}); "
        f"{plan.padding_fraction:.1%} padding; "
        f"{totals.cut_tokens:,} tokens {lost} ({totals.cut_tokens / totals.tokens:.1%})."
    )


def tips(plan: RowPlan, can_pack: bool, longest_block: int | None) -> list[str]:
    layout, histogram, found = plan.layout, plan.length_histogram, []
    covering = int(np.searchsorted(np.cumsum(histogram), _COVERED * histogram.sum())) + layout.special_tokens
    covering = -(-covering // 64) * 64
    if layout.kind == "line_by_line":
        packed = padding_of_histogram(histogram, layout.block_size, layout.special_tokens, packing=True)
        gain = (1 - packed) / (1 - plan.padding_fraction)
        if can_pack and gain >= _WORTH_A_TIP:
            found.append(f"--packing would cut padding to {packed:.1%} and need {gain:.1f} times fewer rows.")
        if layout.block_size / covering >= _WORTH_A_TIP:
            found.append(f"--block_size {covering} would hold {_COVERED:.0%} of the documents whole, at less cost.")
    if layout.long_documents == "truncate" and plan.totals.cut_tokens > _MUCH_CUT * plan.totals.tokens:
        fits = layout.block_size < covering <= (longest_block or covering)
        longer = f", and --block_size {covering} would hold {_COVERED:.0%} of the documents whole" if fits else ""
        found.append(f"--long_documents split would keep every token{longer}.")
    return [f"Tip: {tip}" for tip in found]
