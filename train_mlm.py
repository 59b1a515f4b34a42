"""Train a masked language model. `python train_mlm.py --help` lists the flags."""

import sys

from xla_mlm.cli.main import main


def _mp_fn(index: int) -> None:
    """What xla_spawn.py runs on each core."""
    main(["train", *sys.argv[1:]])


if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
