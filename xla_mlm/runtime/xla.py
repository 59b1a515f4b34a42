"""torch_xla with one device to a replica: a TPU core, or the CPU runtime's device."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as metrics
from torch import Tensor
from torch_xla._internal import tpu
from torch_xla.debug import profiler
from torch_xla.utils.checkpoint import checkpoint

from xla_mlm.runtime.base import Pure, Runtime
from xla_mlm.runtime.chips import CHIPS, chip_of_kind
from xla_mlm.runtime.staging import Staged


class XlaRuntime(Runtime):
    compiles = True

    def stage(self, function: Pure) -> Pure:
        return Staged(function)

    def end_graph(self) -> None:
        torch_xla.sync()

    def wait(self) -> None:
        # Waiting holds new work back. Two replicas that are threads would hold back each other's all-reduce.
        xm.wait_device_ops([] if self.settings.spmd else xm.xla_real_devices([str(self.device)]))

    def sum_across_replicas(self, tensors: list[Tensor]) -> None:
        if self.topology.replicas > 1:
            xm.all_reduce(xm.REDUCE_SUM, tensors)

    def seed(self, seed: int) -> None:
        torch_xla.manual_seed(seed)

    def recompute(self, function: Callable[..., Any], *arguments: Any) -> Any:
        # PyTorch's own does not replay XLA's generator, and XLA would optimise its recomputation away.
        return checkpoint(function, *arguments)

    def compilations(self) -> int:
        return metrics.counter_value("UncachedCompile") or 0

    def host_operations(self) -> list[str]:
        return [name for name in metrics.counter_names() if name.startswith("aten::")]

    def peak_flops(self) -> float | None:
        if self.settings.spmd:
            # torch_xla gives no kind for the virtual device, and takes no real device's name in its place.
            on_tpu = self.settings.accelerator == "tpu"
            chip = CHIPS.get(tpu.get_tpu_type().replace("v5litepod", "v5e")) if on_tpu else None
        else:
            chip = chip_of_kind(xm.xla_device_kind())
        return chip.peak_flops * self.topology.devices if chip else None

    @contextlib.contextmanager
    def profiling(self, folder: Path) -> Iterator[None]:
        self.wait()
        profiler.start_trace(folder)
        try:
            yield
        finally:
            self.wait()
            profiler.stop_trace()

    def metrics_report(self) -> str:
        return metrics.metrics_report()
