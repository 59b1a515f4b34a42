"""Run a script on every core: `python xla_spawn.py --num_cores 8 train_mlm.py ...`."""

import sys

from xla_mlm.cli.main import main

if __name__ == "__main__":
    main(["spawn", *sys.argv[1:]])
