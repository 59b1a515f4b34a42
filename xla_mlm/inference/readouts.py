"""What is computed on the device from a batch. Each gives [rows, slots, ...], and only that is read back."""

from collections.abc import Callable

import torch
from torch import Tensor

from xla_mlm.model.encoder import Inputs
from xla_mlm.model.predictor import Predictor, attention_mask

Readout = Callable[[Predictor, Inputs], Tensor]


def log_probabilities(predictor: Predictor, inputs: Inputs) -> Tensor:
    """Of every token of the vocabulary."""
    logits, cells = predictor.logits(inputs, training=False), inputs["target_cells"]
    if logits.shape[1] == inputs["input_ids"].shape[1]:  # The predictor has answered for every position.
        logits = logits.flatten(0, 1).index_select(0, cells.flatten().long()).unflatten(0, cells.shape)
    return logits.float().log_softmax(-1)


def label_log_probabilities(predictor: Predictor, inputs: Inputs) -> Tensor:
    """Of the token that the mask hides."""
    every = log_probabilities(predictor, inputs)
    ids = torch.arange(every.shape[-1], dtype=torch.int32, device=every.device)
    return torch.where(inputs["labels"][:, :, None] == ids, every, 0.0).sum(-1)


def hidden_sums(predictor: Predictor, inputs: Inputs) -> Tensor:
    """The last hidden states, summed over the tokens of the slot's segment, without its special tokens."""
    if predictor.encoder is None:
        base = predictor.model.eval().base_model
        hidden = base(input_ids=inputs["input_ids"].long(), attention_mask=attention_mask(inputs))[0]
    else:
        hidden = predictor.encoder.hidden_states(inputs, None, False, predictor.hooks)
    in_segment = inputs["target_segments"][:, :, None] == inputs["segment_ids"][:, None, :]
    with torch.autocast(hidden.device.type, enabled=False):
        return torch.bmm((in_segment & (inputs["is_token"][:, None, :] > 0)).float(), hidden.float())
