"""Copies of a user's model, which hold weights of their own only while they are in use."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from peerward.core.state import Schema
from peerward.tasks.rebinding import rebind_forwards


class Twin:
    """A copy of `source`. Its shared parameters are NaN and take no memory, until it is given some.

    `module` has its own buffers, and shares the source's frozen weights.
    """

    def __init__(self, source: nn.Module, schema: Schema) -> None:
        self._source, self._schema = source, schema
        self._buffers = {entry.name for entry in schema.buffers}
        self._names = {entry.name for entry in schema.floats} - self._buffers
        tensors = source.state_dict(keep_vars=True)
        self.module = copy_of(source, hollow=[tensors[name] for name in self._names])
        self._owned: set[str] = set()
        self.release()

    @torch.no_grad()
    def take(self, vector: Tensor, may_share: bool) -> None:
        """With `may_share`, a parameter becomes a view of the vector, if it is laid out alike."""
        own, theirs = self.module.state_dict(keep_vars=True), self._source.state_dict()
        for entry in self._schema.floats:
            name, values = entry.name, vector[entry.span].view(entry.shape)
            if name in self._buffers or name in self._owned:
                own[name].copy_(values)
            elif may_share and _is_alike(values, theirs[name]):
                own[name].data = values
            else:
                own[name].data = torch.empty_like(theirs[name]).copy_(values)
                self._owned.add(name)

    @torch.no_grad()
    def share_source(self) -> None:
        """Its parameters become views of the source's own."""
        own, theirs = self.module.state_dict(keep_vars=True), self._source.state_dict()
        for name in self._names:
            own[name].data = theirs[name]
        for name in self._buffers:
            own[name].copy_(theirs[name])
        self._owned.clear()

    def release(self) -> None:
        own = self.module.state_dict(keep_vars=True)
        for name in self._names:
            own[name].grad = None
            own[name].data = _hollow(own[name])
        self._owned.clear()


def _is_alike(values: Tensor, tensor: Tensor) -> bool:
    return (values.device, values.dtype) == (tensor.device, tensor.dtype) and tensor.is_contiguous()


def _hollow(tensor: Tensor) -> Tensor:
    return tensor.new_full((), torch.nan).expand(tensor.shape)


@torch.no_grad()
def copy_of(
    model: nn.Module, trainable: Iterable[Tensor] = (), hollow: Iterable[Tensor] = ()
) -> nn.Module:
    """A copy that has no gradients, and shares the frozen weights that are not in `trainable`.
    The values of the `hollow` parameters are not copied."""
    thawed = set(map(id, trainable))
    frozen = (p for p in model.parameters() if not p.requires_grad and id(p) not in thawed)
    memo: dict[int, Any] = {id(p): p for p in frozen}
    # A subclass is left to copy itself.
    memo |= {id(p): nn.Parameter(_hollow(p)) for p in hollow if type(p) is nn.Parameter}
    for module in model.modules():
        for value in vars(module).values():
            # Pruning and weight norm keep a computed weight, which cannot be copied with its
            # graph and is computed again on every call.
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach()
            elif isinstance(value, torch.distributed.ProcessGroup):
                memo[id(value)] = value
    twin = copy.deepcopy(model, memo)
    rebind_forwards(twin, memo)
    for module in twin.modules():
        # To evaluate on some CPUs, bitsandbytes would repack and round the weights that are shared.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False
    # TorchScript copies its parameters as plain tensors.
    for original, parameter in zip(model.parameters(), twin.parameters(), strict=True):
        parameter.requires_grad_(original.requires_grad or id(original) in thawed)
    return twin
