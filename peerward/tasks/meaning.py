"""What gives a model's tensors their meaning, beyond their names and shapes.

Each fact is a short text under a key of its own. Two sites compare the keys that both have, so
another version of a library, or a site that knows less of its model, is no difference.
"""

import json
import re
from collections.abc import Sequence
from itertools import islice
from typing import Any

import xxhash
from torch import nn

# These settings of a Hugging Face model change what it computes from the same weights.
_IN_CONFIG = re.compile(
    r"model_type|(^|_)act(_fn|ivation)?($|_function)|heads?$|rope|rotary|norm_|scal(e|ing)|"
    r"position_embedding_type|window|softcap|is_decoder|pool|stride|dilation"
)
_ONLY_IN_TRAINING = re.compile(r"drop|init|loss")
_IN_LAYERS = ("stride", "dilation", "num_groups", "num_heads", "negative_slope")
# A greeting has room for this many facts of each kind, each of this many characters.
_MOST, _LONGEST = 32, 60
_SENTENCE = "The Quick café's 12 foxes, jumping over lazy dogs."


def of_model(model: nn.Module) -> dict[str, str]:
    config = getattr(model, "config", None)
    settings = config.to_dict() if config is not None and hasattr(config, "to_dict") else {}
    facts = _of_config(settings) if settings else _of_layers(model)
    return facts | _of_adapters(model) | of_classes(_label_names(settings))


def of_classes(names: Sequence[object]) -> dict[str, str]:
    """A site may list only the first classes, so the first ones are compared one by one."""
    plain = [" ".join(str(name).casefold().split()) for name in names]
    facts = {f"class {at}": _short(name) for at, name in enumerate(plain[:_MOST])}
    rest = {f"the order of {len(plain)} classes": _hashed(plain)} if plain[_MOST:] else {}
    return facts | rest


def of_tokenizer(tokenizer: Any) -> dict[str, str]:
    """The sentence shows how it treats letter case, accents and digits."""
    if not (hasattr(tokenizer, "get_vocab") and callable(tokenizer)):
        return {}
    vocabulary = sorted(tokenizer.get_vocab().items())
    ids = tokenizer(_SENTENCE, add_special_tokens=False)["input_ids"]
    return {"tokenizer": f"{len(vocabulary)} tokens, {_hashed([vocabulary, list(ids)])}"}


def _label_names(settings: dict[str, Any]) -> list[str]:
    """transformers calls a class LABEL_0 where nobody has named it."""
    names = {int(at): name for at, name in (settings.get("id2label") or {}).items()}
    is_named = any(name != f"LABEL_{at}" for at, name in names.items())
    return [names[at] for at in sorted(names)] if is_named else []


def _of_config(settings: dict[str, Any]) -> dict[str, str]:
    flat = dict(settings)
    for key, value in settings.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{inner}": each for inner, each in flat.pop(key).items()}
    facts = (
        (f"config.{key}"[:_LONGEST], _short(json.dumps(_as_float(value), default=str)))
        for key, value in sorted(flat.items())
        if _IN_CONFIG.search(key) and not _ONLY_IN_TRAINING.search(key)
    )
    return dict(islice(facts, _MOST))


def _as_float(value: Any) -> Any:
    """One file says 10000 where another says 10000.0."""
    return float(value) if type(value) is int else value


def _of_layers(model: nn.Module) -> dict[str, str]:
    facts = {}
    for name, module in model.named_modules():
        kind = type(module)
        if kind.__module__.startswith("torch.nn.modules."):
            settings = [
                f"{key}={getattr(module, key)}" for key in _IN_LAYERS if hasattr(module, key)
            ]
            if settings or kind.__module__.endswith(".activation"):
                facts[f"layer {_short(name)}"] = _short(" ".join([kind.__name__, *settings]))
    return dict(islice(facts.items(), _MOST))


def _of_adapters(model: nn.Module) -> dict[str, str]:
    """PEFT keeps a factor for each adapter of a layer, and other LoRA layers keep a single one."""
    factors: list[Any] = []
    for module in model.modules():
        scaling = getattr(module, "scaling", None)
        if isinstance(scaling, dict):
            factors += scaling.values()
        elif isinstance(scaling, int | float) and hasattr(module, "lora_A"):
            factors.append(scaling)
    texts = [f"{float(factor):.6g}" for factor in factors]
    shown = texts[:1] if len(set(texts)) == 1 else texts
    key = "the adapters' scaling, from lora_alpha and use_rslora,"
    return {key: _short(", ".join(shown))} if texts else {}


def _short(text: str) -> str:
    return text if len(text.encode()) <= _LONGEST else _hashed(text)


def _hashed(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value).encode())
