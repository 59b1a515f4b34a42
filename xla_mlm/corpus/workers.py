"""Processes for a tokenizer that is written in Python, and so cannot use several cores through threads.

They are started as new interpreters. A fork is unsafe once XLA runs, and `multiprocessing`'s other ways of starting
import the user's main script again.
"""

import pickle
import subprocess
import sys
import threading
from typing import Any

from xla_mlm.corpus.light_imports import hide_torch

# A process takes seconds to start, in which a Python tokenizer gets through about this many characters.
CHARACTERS_BEFORE_STARTING = 2 << 20


def tokenise_here(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    return [tokenizer.encode(text, add_special_tokens=False, verbose=False) for text in texts]


class Workers:
    """Gives each thread that calls it a process of its own, once the input has proved large."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._characters = 0
        self._processes: dict[int, subprocess.Popen[bytes]] = {}

    def __call__(self, texts: list[str]) -> list[list[int]]:
        self._characters += sum(map(len, texts))
        if self._characters < CHARACTERS_BEFORE_STARTING:
            return tokenise_here(self._tokenizer, texts)
        thread = threading.get_ident()
        if thread not in self._processes:
            # Its own session, so that Ctrl-C reaches only the parent. It ends when its input does.
            self._processes[thread] = subprocess.Popen(
                [sys.executable, "-c", f"import sys; sys.path[:] = {sys.path!r}; import {__name__} as w; w.serve()"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
            # A tokenizer's own code, from the Hub, may need torch.
            _ask(self._processes[thread], type(self._tokenizer).__module__.startswith("transformers."))
            _ask(self._processes[thread], self._tokenizer)
        return _ask(self._processes[thread], texts)

    def close(self) -> None:
        while self._processes:
            with self._processes.popitem()[1] as process:
                process.kill()


def _ask(process: subprocess.Popen[bytes], message: object) -> Any:
    assert process.stdin and process.stdout
    try:
        pickle.dump(message, process.stdin)
        process.stdin.flush()
        return pickle.load(process.stdout)
    except (EOFError, BrokenPipeError) as error:
        raise RuntimeError(f"A tokenising process ended with status {process.wait()}.") from error


def serve() -> None:
    """A worker's side of the exchange."""
    questions, answers = sys.stdin.buffer, sys.stdout.buffer
    sys.stdout = sys.stderr

    def answer(value: object) -> None:
        pickle.dump(value, answers)
        answers.flush()

    try:
        if pickle.load(questions):
            hide_torch()
        answer(None)
        tokenizer = pickle.load(questions)
        answer(None)
        while True:
            answer(tokenise_here(tokenizer, pickle.load(questions)))
    except (EOFError, BrokenPipeError):
        return
