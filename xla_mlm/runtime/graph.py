"""What passes between the tracer and the TPU compiler."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Graph:
    hlo: bytes  # An HloModuleProto.
    donated: tuple[int, ...]  # The parameters whose memory the outputs may take over.
    spmd: bool
    argument_bytes: int  # On one device, as are all sizes here.
    idle_bytes: int  # Held meanwhile but not used: the optimizer's state, during evaluation.


@dataclass(frozen=True)
class Compiled:
    """For one device. A graph that the compiler refused for its size has only a memory figure, a lower bound."""

    memory_bytes: int
    flops: float | None = None
    cycles: int | None = None

    @property
    def refused(self) -> bool:
        return self.cycles is None
