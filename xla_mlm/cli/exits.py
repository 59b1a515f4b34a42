"""How a command ends: its last message and its exit status."""

import sys
from collections.abc import Callable

from xla_mlm.errors import UserError


def run_command(command: Callable[[], object]) -> None:
    try:
        command()
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
