"""Reads a stock model's weights, and moves them between host and device without untying them."""

import copy
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import PreTrainedModel

from xla_mlm import console
from xla_mlm.errors import UserError
from xla_mlm.model.predictor import Predictor
from xla_mlm.model.probe import check_against_stock, freeze_idle_weights
from xla_mlm.model.spec import ModelSpec

_PROBE_TOKENS = 6


def build_model(spec: ModelSpec, seed: int, checkpoint: Path | None = None) -> PreTrainedModel:
    """The model in fp32 on the host. Not safe beside another thread: see `Runtime.one_at_a_time`."""
    torch.manual_seed(seed)
    source = str(checkpoint) if checkpoint else spec.settings.name
    model = spec.new_model() if source is None else _load(spec, source, resuming=checkpoint is not None)
    rows = model.get_input_embeddings().num_embeddings
    if rows < len(spec.tokenizer):
        console.warn(f"The tokenizer has {len(spec.tokenizer)} tokens and the model {rows}; the rest start untrained.")
        model.resize_token_embeddings(len(spec.tokenizer))
    predictor = Predictor(model, spec.sparse)
    if spec.sparse:
        check_against_stock(predictor, probe_tokens(spec))
    freeze_idle_weights(predictor, probe_tokens(spec))
    return model


def probe_tokens(spec: ModelSpec) -> list[int]:
    vocabulary = spec.vocabulary
    masks = [] if vocabulary.mask_id is None else [vocabulary.mask_id]
    return [*vocabulary.prefix, *vocabulary.ordinary_ids[:_PROBE_TOKENS].tolist(), *masks, *vocabulary.suffix]


def _load(spec: ModelSpec, source: str, resuming: bool) -> PreTrainedModel:
    config = copy.deepcopy(spec.config)
    if resuming:
        config.vocab_size = max(config.vocab_size, len(spec.tokenizer))
    try:
        model, report = spec.auto_class.from_pretrained(
            source,
            config=config,
            dtype=torch.float32,
            attn_implementation="eager",
            use_kernels=False,  # Hub kernels are on by default, and fail on XLA.
            ignore_mismatched_sizes=True,  # Reported below, by name.
            output_loading_info=True,
            **spec.settings.hub.kwargs(),
        )
    except (OSError, SafetensorError, RuntimeError, EOFError) as error:
        raise UserError(
            f"The weights of {source} cannot be read: {str(error).splitlines()[0] if str(error) else 'truncated'} "
            "Name a whole model, or use --config_name with --tokenizer_name to train this shape from scratch."
        ) from error
    if report["mismatched_keys"]:
        name, stored, needed = min(report["mismatched_keys"])
        raise UserError(
            f"{source} holds {name} as {list(stored)}, but the config needs {list(needed)}. "
            "Leave --config_name and --config_overrides out, or train from scratch without --model_name_or_path."
        )
    if missing := sorted(report["missing_keys"]):
        console.warn(f"{source} lacks {len(missing)} weights, which start at random: {', '.join(missing[:4])}.")
    return model


def move(model: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """Convert each tensor once. `model.to("xla")` makes a copy for each module that shares a weight."""
    moved: dict[Tensor, nn.Parameter] = {}
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if weight not in moved:
                moved[weight] = nn.Parameter(convert(weight.detach()), weight.requires_grad)
            setattr(module, name, moved[weight])
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, convert(buffer))


def host_state(model: nn.Module) -> dict[str, Tensor]:
    """The state dict as plain CPU tensors, in which tied weights are still one tensor."""
    copies: dict[Tensor, Tensor] = {}
    state = model.state_dict(keep_vars=True)
    for tensor in state.values():
        if tensor not in copies:
            copies[tensor] = tensor.detach().cpu()
    return {name: copies[tensor] for name, tensor in state.items()}
