"""Hugging Face models and tokenizers by name or folder, and their LoRA adapters."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from peerward.core.errors import InputError
from peerward.core.options import Count, Options, Positive

# These arguments load a model without running its authors' code or unpickling its weights.
SAFELY = {"dtype": torch.float32, "use_safetensors": True, "trust_remote_code": False}


class Lora(Options):
    rank: Count = 8
    alpha: Positive = 16.0
    modules: list[str] | None = None
    # With one frozen A for all nodes, the mean of their Bs gives the mean of their products.
    freeze_a: bool = False


def quiet_transformers() -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def load_tokenizer(name: str) -> Any:
    transformers = quiet_transformers()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise unusable(name, error) from None
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def with_adapters(model: nn.Module, setting: Lora | bool, task_type: str) -> Any:
    if setting is False:
        return model
    from peft import LoraConfig, get_peft_model

    lora = Lora() if setting is True else setting
    adapters = LoraConfig(
        task_type=task_type,
        r=lora.rank,
        lora_alpha=lora.alpha,
        target_modules=lora.modules or "all-linear",
        # Before 0.22, PEFT takes the first layer of DistilBERT's head for one of the body.
        exclude_modules=["pre_classifier"]
        if hasattr(model, "pre_classifier") and not lora.modules
        else None,
    )
    with _without_bitsandbytes():
        adapted = get_peft_model(model, adapters)
    for name, weight in adapted.named_parameters():
        if lora.freeze_a and ".lora_A." in name:
            weight.requires_grad_(False)
    return adapted


@contextmanager
def _without_bitsandbytes() -> Iterator[None]:
    """PEFT imports it wherever it is installed, and that starts CUDA, which the nodes that are
    forked later could then not use. No built-in task needs it."""
    from peft import import_utils

    is_hidden = sys.modules.setdefault("bitsandbytes", None) is None  # type: ignore[arg-type]
    try:
        yield
    finally:
        if is_hidden:
            del sys.modules["bitsandbytes"]
            import_utils.is_bnb_available.cache_clear()
            import_utils.is_bnb_4bit_available.cache_clear()


def unusable(name: str, error: Exception, classes: int | None = None) -> InputError:
    cause = str(error).strip().splitlines()[0]
    if "mismatch" in cause:
        cause = f"its head was trained for another number of classes than this task's {classes}."
    return InputError(
        f"Cannot use task.model '{name}': {cause} Give a Hugging Face name, or a folder with "
        "a tokenizer and safetensors weights."
    )
