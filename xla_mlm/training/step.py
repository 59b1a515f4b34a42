"""The device's work in one step. Nothing here reads from the device but `take_loss`.

Without accumulation a step is one graph. With it there are two, whatever the number of passes: a pass that adds to
the gradients, and the update, which leaves them at zero.
"""

import numpy as np
import torch
from torch import Tensor

from xla_mlm.batches.batch import Batch
from xla_mlm.model.predictor import Predictor, target_losses
from xla_mlm.runtime.base import Runtime
from xla_mlm.training.adamw import CompiledAdamW, stored_zeros


class Step:
    def __init__(self, predictor: Predictor, runtime: Runtime, accumulation: int, label_smoothing: float) -> None:
        self.predictor, self.runtime = predictor, runtime
        self.weights = [weight for weight in predictor.model.parameters() if weight.requires_grad]
        self._cuts_passes = runtime.compiles and accumulation > 1
        self._label_smoothing = label_smoothing
        self._sums: list[Tensor] = []  # The gradients, when they last from graph to graph.
        self._loss = runtime.put(torch.zeros(1))

    def prepare(self, optimizer: torch.optim.Optimizer) -> None:
        """Put in place what a step leaves behind, so that the first step's graph is that of all the others."""
        if isinstance(optimizer, CompiledAdamW):
            optimizer.create_state()
        if self._cuts_passes:
            self._sums = [self.runtime.pin_state(stored_zeros(weight, self.runtime)) for weight in self.weights]
            for weight, total in zip(self.weights, self._sums, strict=True):
                weight.grad = total
        self._pin(optimizer)

    def accumulate(self, batch: Batch, step_targets: int) -> None:
        """Add this batch's part of the mean loss over all the targets of the step, on every replica."""
        runtime = self.runtime
        if self.predictor.encoder is None:
            # A stock model's dropout draws from the device's generator, which no checkpoint holds.
            runtime.seed(int(batch["row_keys"][0]) % 2**31)
        inputs = runtime.put_batch({name: values for name, values in batch.items() if name != "groups"})
        with runtime.autocast():
            logits = self.predictor.logits(inputs, training=True)
        share = runtime.put(torch.tensor([1 / max(step_targets, 1)]))
        loss = target_losses(logits, inputs["labels"], self._label_smoothing).sum() * share
        loss.backward()
        self._loss = self._loss + loss.detach()
        if self._cuts_passes:
            # Whatever is still named when a graph ends becomes one of its outputs.
            del logits, loss, inputs
            for weight in self.weights:
                runtime.pin_state(_gradient(weight))
            runtime.end_graph()

    def reduce_and_clip(self, max_norm: float) -> Tensor:
        gradients = [_gradient(weight) for weight in self.weights]
        self.runtime.sum_across_replicas(gradients)
        norm = torch.nn.utils.get_total_norm(gradients)
        if np.isfinite(max_norm):
            torch.nn.utils.clip_grads_with_norm_(self.weights, max_norm, norm)
        return norm

    def finish(self, optimizer: torch.optim.Optimizer) -> None:
        """After the optimizer has stepped and the gradients are dropped."""
        if self._cuts_passes:
            # In place, or the graph would hold the old gradients and the new zeros at once.
            for weight, total in zip(self.weights, self._sums, strict=True):
                weight.grad = self.runtime.pin_state(total.zero_())
        self._pin(optimizer)
        self.runtime.end_graph()

    def take_loss(self) -> float:
        """The sum of the steps' losses since the last call."""
        total = float(self.runtime.read_total(self._loss)[0])
        self._loss = self.runtime.put(torch.zeros(1))
        return total

    def _pin(self, optimizer: torch.optim.Optimizer) -> None:
        if self.runtime.settings.shard is None:
            return
        for weight in self.weights:
            self.runtime.pin_weight(weight)
            for state in optimizer.state[weight].values():
                if isinstance(state, Tensor) and state.device == weight.device:
                    self.runtime.pin_state(state)


def _gradient(weight: Tensor) -> Tensor:
    if weight.grad is None:
        # A layer that this pass skipped (LayerDrop) must still take part in the sum across replicas.
        weight.grad = torch.zeros_like(weight)
    return weight.grad
