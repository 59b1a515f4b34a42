"""Train masked language models on TPUs with PyTorch/XLA."""

__version__ = "0.1.0"
