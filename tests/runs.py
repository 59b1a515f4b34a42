"""Small training runs, and what they leave."""

import json

import torch
from processes import command
from safetensors.torch import load_file


def flags(model, corpus, output, **options):
    """A short packed run. An option of None is left out."""
    defaults = {
        "do_train": True,
        "packing": True,
        "block_size": 64,
        "global_batch_size": 8,
        "learning_rate": 1e-3,
        "logging_steps": 1,
        "accelerator": "cpu",
    }
    given = {"model_name_or_path": model, "train_file": corpus, "output_dir": output} | defaults | options
    return [f"--{name}={value}" for name, value in given.items() if value is not None]


def train(model, corpus, output, env=None, **options):
    return command("train", *flags(model, corpus, output, **options), env=env)


def results(folder):
    return json.loads((folder / "all_results.json").read_text())


def logged(folder, name="loss"):
    entries = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [entry[name] for entry in entries if name in entry]


def weights(folder):
    return load_file(folder / "model.safetensors")


def checkpoints(folder):
    return sorted(int(path.name.split("-")[1]) for path in folder.glob("checkpoint-*"))


def assert_same_run(found, expected, tolerance=1e-4):
    """With a tolerance of 0, bit for bit."""
    assert logged(expected)
    for name in ("loss", "grad_norm", "eval_loss"):
        torch.testing.assert_close(logged(found, name), logged(expected, name), atol=max(tolerance, 1e-6), rtol=0)
    assert logged(found, "tokens_seen") == logged(expected, "tokens_seen")
    torch.testing.assert_close(weights(found), weights(expected), atol=tolerance, rtol=0)


def assert_refused(outcome, *words):
    """One message that holds these words, and no traceback."""
    assert outcome.status == 2, outcome.err
    assert "Traceback" not in outcome.err
    assert outcome.err.count("Error:") == 1, outcome.err
    for word in words:
        assert word in outcome.err.partition("Error:")[2], outcome.err
