"""Index arithmetic for runs of different lengths that lie end to end in one flat array."""

import numpy as np


def starts_of(lengths: np.ndarray) -> np.ndarray:
    return np.cumsum(lengths) - lengths


def unroll(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each element: the run that it belongs to, and its place in that run."""
    run = np.repeat(np.arange(len(lengths)), lengths)
    return run, np.arange(len(run)) - starts_of(lengths)[run]


def running_total(values: np.ndarray, run: np.ndarray) -> np.ndarray:
    """The sum of the values before each one in its own run. `run` is sorted."""
    before = starts_of(values)
    first = np.flatnonzero(np.diff(run, prepend=-1))
    return before - np.repeat(before[first], np.diff(first, append=len(run)))
