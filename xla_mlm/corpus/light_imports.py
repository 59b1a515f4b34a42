"""Importing transformers for its tokenizers alone."""

import logging
import sys


def hide_torch() -> None:
    """Keep torch and torch_xla out of this process, for good, unless they or transformers are already in it.

    Loading a tokenizer makes transformers import both if they are installed, which takes seconds and hundreds of
    megabytes, and on a TPU VM reaches for the chips.
    """
    if "transformers" in sys.modules or "torch" in sys.modules:
        return
    for name in ("torch", "torch_xla", "jax"):
        sys.modules[name] = None  # type: ignore[assignment]  # Python's sign that a module is not to be found.
    logging.getLogger("transformers").addFilter(lambda record: "PyTorch was not found" not in record.getMessage())
