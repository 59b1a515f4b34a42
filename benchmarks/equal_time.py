"""Held-out loss against wall-clock time on XLA's CPU runtime, for xla-mlm and the stock Trainer in turn.

    XLA_MLM_CORPORA=... python benchmarks/equal_time.py --chart docs/equal-time.svg

The clock starts at the process's start, so it counts imports, tokenising and compiling, and stops only while a
snapshot is saved. One stock evaluation, with fixed masks, then scores every snapshot of both. Each side is
shown at the learning rate that ends lower.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
import zlib
from pathlib import Path
from typing import Any

from contenders import BERT_TINY, ESM, WIKITEXT, Contender, corpus_path, hardware, read_texts, train

# Model, corpus, and a block size that spares the peer needless padding.
WORK = {
    "ESM-2 8M, one protein family": (ESM, "protein/pts_iia_family.a3m", 192),
    "BERT-tiny, WikiText": (BERT_TINY, WIKITEXT, 384),
}
LEARNING_RATES = (1e-4, 4e-4)
SNAPSHOTS = 6
Curve = list[tuple[float, float]]


def train_for(contender: Contender, seconds: float, folder: Path, started: float) -> None:
    """Leaves snapshots named for the second at which each was taken."""
    taken = 0

    def at_log(tokens: int, model: Any) -> bool:
        import torch

        nonlocal started, taken
        elapsed = time.time() - started
        if elapsed >= seconds * (taken + 1) / SNAPSHOTS:
            torch.save({name: value.cpu() for name, value in model.state_dict().items()}, folder / f"{elapsed:.1f}.pt")
            taken, started = int(elapsed / seconds * SNAPSHOTS), time.time() - elapsed
        return taken < SNAPSHOTS

    train(contender, str(folder / "scratch"), at_log)


def score(model_name: str, texts: list[str], block_size: int, folder: Path) -> Curve:
    import torch
    from transformers import AutoModelForMaskedLM, AutoTokenizer, DataCollatorForLanguageModeling

    tokenizer, model = AutoTokenizer.from_pretrained(model_name), AutoModelForMaskedLM.from_pretrained(model_name)
    documents = sorted(tokenizer(texts, truncation=True, max_length=block_size)["input_ids"], key=len)
    torch.manual_seed(0)
    collate = DataCollatorForLanguageModeling(tokenizer)
    batches = [collate([{"input_ids": ids} for ids in documents[at : at + 8]]) for at in range(0, len(documents), 8)]
    counts = [int((batch["labels"] != -100).sum()) for batch in batches]

    @torch.no_grad()
    def loss() -> float:
        return sum(float(model(**each).loss) * n for each, n in zip(batches, counts, strict=True) if n) / sum(counts)

    curve = [(0.0, loss())]
    for path in sorted(folder.glob("*.pt"), key=lambda path: float(path.stem)):
        model.load_state_dict(torch.load(path))
        curve.append((float(path.stem), loss()))
    return curve


def race(model: str, corpus: str, block_size: int, seconds: float, scratch: Path) -> dict[str, Curve]:
    texts, curves = read_texts(corpus_path(corpus)), {}
    held_out = [text for text in texts if zlib.crc32(text.encode()) % 16 == 0]
    training = scratch / "train.txt"
    training.write_text("".join(f"{text}\n" for text in texts if zlib.crc32(text.encode()) % 16))
    for attention in (None, "eager"):
        tried = {}
        for rate in LEARNING_RATES:
            contender = Contender(model, str(training), "xla_cpu", 2, attention, block_size, learning_rate=rate)
            folder = Path(tempfile.mkdtemp(dir=scratch))
            arguments = (contender, seconds, folder, time.time())
            process = multiprocessing.get_context("spawn").Process(target=train_for, args=arguments)
            process.start()
            process.join()
            assert process.exitcode == 0
            name = f"{contender.name}, learning rate {rate:g}"
            tried[name] = score(model, held_out, block_size, folder)
            print(f"  {name}: " + ", ".join(f"{loss:.3f} at {t:.0f}" for t, loss in tried[name]), flush=True)
        name, curve = min(tried.items(), key=lambda item: item[1][-1][1])
        curves[name] = curve
    return curves


def chart(races: dict[str, dict[str, Curve]]) -> str:
    parts = [f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {380 * len(races)} 270" font-family="sans-serif">']
    parts.append('<rect width="100%" height="100%" fill="white"/>')
    for number, (title, curves) in enumerate(races.items()):
        times, losses = zip(*(point for curve in curves.values() for point in curve), strict=True)
        low, high = min(losses), max(losses)
        parts.append(f'<g transform="translate({380 * number + 50},35)" font-size="12">')
        parts.append(f'<text y="-16" font-weight="bold">{title}: held-out loss</text>')
        parts.append('<path d="M0 -5V170H300" fill="none" stroke="gray"/>')
        parts.append(f'<text x="-36" y="4">{high:.2f}</text><text x="-36" y="164">{low:.2f}</text>')
        parts.append(f'<text y="186">0</text><text x="275" y="186">{max(times):.0f} s</text>')
        for row, ((name, curve), colour) in enumerate(zip(curves.items(), ("#0b62b0", "#b8560b"), strict=True)):
            points = " ".join(f"{300 * t / max(times):.0f},{160 * (high - y) / (high - low):.0f}" for t, y in curve)
            parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>')
            parts.append(f'<text y="{206 + 16 * row}" fill="{colour}">{name}</text>')
        parts.append("</g>")
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--chart", type=Path)
    flags, races = parser.parse_args(), {}
    os.environ |= {"PJRT_DEVICE": "CPU", "TRANSFORMERS_VERBOSITY": "error", "TQDM_DISABLE": "1"}
    print(f"Held-out loss by seconds, on {hardware()}.")
    for title, work in WORK.items():
        print(title)
        with tempfile.TemporaryDirectory() as scratch:
            races[title] = race(*work, flags.seconds, Path(scratch))
    if flags.chart:
        flags.chart.write_text(chart(races))


if __name__ == "__main__":
    main()
