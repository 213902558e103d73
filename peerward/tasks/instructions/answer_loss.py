"""A causal model's loss on its answers, in the precision that is faster on the device."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from peerward.tasks.instructions.dialogues import IGNORED

Precision = Literal["auto", "float32", "bfloat16"]
# On a CPU, the backward pass of fused attention is several times slower in bfloat16 than the plain
# one. That takes memory in the square of a row's length, so it serves only for short rows.
_SHORT_ROW = 384


def in_bfloat16(precision: Precision, device: torch.device) -> bool:
    """`auto` asks for instructions in the hardware, since emulation is slower than float32."""
    if precision != "auto":
        return precision == "bfloat16"
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def base_weights(model: nn.Module) -> Iterator[Tensor]:
    """The frozen weights that came with the model. What trains, and any adapter, stays float32."""
    named = model.named_parameters()
    return (weight for name, weight in named if not weight.requires_grad and "lora_" not in name)


def answer_losses(model: Any, batch: Mapping[str, Tensor], bfloat16: bool) -> Tensor:
    """One for each token of an answer. The model's own loss would compute the prompts' logits."""
    ids, targets = batch["input_ids"], functional.pad(batch["labels"], (-1, 1), value=IGNORED)
    answers = targets != IGNORED

    def only_answers(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        return inputs[0][answers][None]

    with ExitStack() as stack:
        stack.enter_context(model.get_output_embeddings().register_forward_pre_hook(only_answers))
        if bfloat16:
            stack.enter_context(torch.autocast(ids.device.type, torch.bfloat16))
        if bfloat16 and ids.is_cpu and ids.shape[1] <= _SHORT_ROW:
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        output = model(input_ids=ids, attention_mask=batch["attention_mask"], use_cache=False)
    return functional.cross_entropy(output.logits[0].float(), targets[answers], reduction="none")
