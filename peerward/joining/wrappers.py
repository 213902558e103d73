"""The wrappers that users put around a model: those that come off, and those that cannot work."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from peerward.core.attributes import is_dtensor
from peerward.core.errors import InputError

_INSTEAD = (
    "Use DistributedDataParallel, or fully_shard (FSDP2) with peerward.join in your own loop."
)
_FIXES = {
    "FSDP": f"This form of FSDP or tensor parallelism is not supported. {_INSTEAD}",
    "DeepSpeed": f"DeepSpeed is not supported. {_INSTEAD}",
    "quantised": "This quantised model is not supported. Load the base with bitsandbytes in 4 "
    "bits, or in bfloat16 or float32.",
}
# A class from a module whose name has one of these parts marks a model that cannot work.
_MARKS = {
    "fsdp": "FSDP",
    "deepspeed": "DeepSpeed",
    "bitsandbytes": "quantised",
    "torchao": "quantised",
    "quantized": "quantised",
    "quanto": "quantised",
}
_FOUR_BITS = ("Linear4bit", "LinearNF4", "LinearFP4", "Params4bit")


def refusal(name: str) -> InputError:
    return InputError(_FIXES[name])


def require_one_site(site_id: int | None) -> None:
    """For a model whose ranks share their gradients."""
    if site_id is None:
        raise InputError(
            "Without an 'id', each rank is a peer, and DistributedDataParallel or FSDP would mix "
            "their gradients in before the defence saw them. Remove that wrapper, or give the site "
            "an 'id' so that the whole job is one peer."
        )


def is_sharded(model: object) -> bool:
    """Whether `fully_shard` has been applied to the model, or to a part of it."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return any(kind.__name__ == "FSDPModule" for each in modules for kind in type(each).__mro__)


def unwrap(model: nn.Module) -> tuple[nn.Module, bool]:
    """The model within DDP, DataParallel and `torch.compile`, and whether DDP was among them."""
    if not isinstance(model, nn.Module):
        raise InputError(
            f"join takes the model itself, a torch.nn.Module, and not a {type(model).__name__}."
        )
    _require_whole(model)
    distributed = any(isinstance(module, DistributedDataParallel) for module in model.modules())
    while True:
        if isinstance(model, DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif isinstance(inner := getattr(model, "_orig_mod", None), nn.Module):
            model = inner
        else:
            return model, distributed


def _require_whole(model: nn.Module) -> None:
    """Classes are told by their names, so that none of these libraries has to be imported."""
    parts = [*model.modules(), *model.parameters()]
    # An 8-bit layer takes its scales out of its weight as it first runs, so no copy can share that.
    others = [part for part in parts if type(part).__name__ not in _FOUR_BITS]
    for part in others:
        words = {word for kind in type(part).__mro__ for word in kind.__module__.split(".")}
        for mark in words & _MARKS.keys():
            raise refusal(_MARKS[mark])
        if is_dtensor(part):
            raise refusal("FSDP")
        if hasattr(part, "ds_id"):
            raise refusal("DeepSpeed")
        if getattr(part, "is_quantized", False) is True and len(others) == len(parts):
            raise refusal("quantised")
