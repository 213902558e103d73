"""A model's state as one flat vector, and the schema that maps it to named tensors."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import accumulate

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from peerward.core import blocks
from peerward.core.buffers import blank
from peerward.core.dither import wide
from peerward.core.errors import InputError, brief, listed

MAX_VALUE = 1e6
_STATISTICS = ("running_mean", "running_var")


@dataclass(frozen=True)
class Entry:
    """One tensor, and its place: in elements of the vector, or in bytes of the extras."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    span: slice


@dataclass(frozen=True, eq=False)
class State:
    """`vector` holds every float that trains; `extras`, the bytes of integer and bool buffers.

    Rules see the vector alone, so counters stay out of sums and distances. Never edit either.
    """

    vector: Tensor
    extras: Tensor


class Schema:
    """What travels of a model: trainable parameters and buffers, a tied tensor once.

    A buffer that starts beyond `limit`, such as an attention mask of −∞, is a constant of the
    architecture. Every neighbour would refuse it, so it stays with its model. So do the tensors
    that the `local` patterns name. `self.local` lists both kinds, and `self.personal` the second.

    A vector has the model's own `dtype`. Where the model has several, it has float32 or wider.
    """

    def __init__(
        self, model: nn.Module, limit: float = MAX_VALUE, local: Sequence[str] = ()
    ) -> None:
        travelling: dict[int, tuple[str, Tensor]] = {}
        self.local: list[str] = []
        self.personal = _matching(model, local)
        frozen = {name for name, each in model.named_parameters() if not each.requires_grad}
        for name, tensor in model.state_dict(keep_vars=True).items():
            # A quantised weight's scales are saved under its own name.
            if not frozen.isdisjoint(accumulate(name.split(".")[:-1], "{}.{}".format)):
                continue
            _require_real(name, tensor)
            if name in self.personal:
                self.local.append(name)
            elif isinstance(tensor, nn.Parameter) and not tensor.requires_grad:
                continue
            elif tensor.is_floating_point() and tensor.element_size() == 1:
                raise InputError(
                    f"The model's '{name}' is in {tensor.dtype}, which is too coarse to be mixed. "
                    "Hold it in bfloat16 or wider, or freeze it as a parameter."
                )
            elif tensor.requires_grad or name.endswith(_STATISTICS) or _is_within(tensor, limit):
                travelling.setdefault(id(tensor), (name, tensor))
            else:
                self.local.append(name)
        self.floats: list[Entry] = []
        self.others: list[Entry] = []
        self.buffers: list[Entry] = []
        self.size = self.extra_bytes = 0
        # The widest come first, so that each run of one dtype is aligned in a payload.
        for name, tensor in sorted(
            travelling.values(), key=lambda item: (-item[1].element_size(), str(item[1].dtype))
        ):
            if tensor.is_floating_point():
                span = slice(self.size, self.size + tensor.numel())
                self.floats.append(Entry(name, tuple(tensor.shape), tensor.dtype, span))
                self.buffers += [] if tensor.requires_grad else self.floats[-1:]
                self.size = span.stop
            else:
                span = slice(self.extra_bytes, self.extra_bytes + tensor.nbytes)
                self.others.append(Entry(name, tuple(tensor.shape), tensor.dtype, span))
                self.extra_bytes = span.stop
        if len(self.buffers) == len(self.floats) and local:
            raise InputError("'local' leaves no trainable parameter to share. Name fewer.")
        if len(self.buffers) == len(self.floats):
            raise InputError("The model has nothing to train. Unfreeze some of its parameters.")
        self.is_uniform = len({entry.dtype for entry in self.floats}) == 1
        self.dtype = self.floats[0].dtype if self.is_uniform else wide(self.floats[0].dtype)
        self.nbytes = self.size * self.dtype.itemsize + self.extra_bytes
        self.statistics = [entry for entry in self.buffers if entry.name.endswith(_STATISTICS)]
        self._variances = [e for e in self.statistics if e.name.endswith("running_var")]
        edges = [0, *(at for e in self.statistics for at in (e.span.start, e.span.stop)), self.size]
        self._weights = [slice(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b]
        self.digest = hashlib.sha256(self.describe().encode()).hexdigest()[:16]

    def describe(self) -> str:
        """One line a tensor, in payload order: name, dtype, shape."""
        return "".join(
            f"{e.name} {str(e.dtype).removeprefix('torch.')} {'x'.join(map(str, e.shape))}\n"
            for e in self.floats + self.others
        )

    def blank(self, device: torch.device) -> Tensor:
        """An uninitialised vector. The extras fit behind it, so it can be sent without a copy."""
        memory = blank(self.nbytes, torch.uint8, device)
        return memory[: self.nbytes - self.extra_bytes].view(self.dtype)

    def read(self, model: nn.Module, device: torch.device | None = None) -> State:
        """The model's state, by default on the model's own device."""
        return self.read_tensors(model.state_dict(), device)

    @torch.no_grad()
    def read_tensors(
        self, tensors: Mapping[str, Tensor], device: torch.device | None = None
    ) -> State:
        device = device or tensors[self.floats[0].name].device
        vector = self.blank(device)
        for entry in self.floats:
            vector[entry.span].view(entry.shape).copy_(tensors[entry.name])
        extras = torch.empty(self.extra_bytes, dtype=torch.uint8, device=device)
        for entry in self.others:
            extras[entry.span] = tensors[entry.name].reshape(-1).view(torch.uint8)
        return State(vector, extras)

    @torch.no_grad()
    def load(self, model: nn.Module, vector: Tensor, extras: Tensor | None = None) -> None:
        tensors = model.state_dict()
        for entry in self.floats:
            tensors[entry.name].copy_(vector[entry.span].view(entry.shape))
        if extras is not None:
            for entry in self.others:
                aligned = extras[entry.span].clone()
                tensors[entry.name].copy_(aligned.view(entry.dtype).view(entry.shape))

    def weights(self, vector: Tensor) -> Tensor:
        """The vector without its running statistics, which is what distances are measured on.

        Statistics are in the units of the data, so one column of large values would swamp the rest.
        """
        return torch.cat([vector[span] for span in self._weights]) if self.statistics else vector

    def length(self, vector: Tensor) -> float:
        """That of the `weights`. Like the next three, it copies nothing."""
        return math.hypot(*(blocks.length(vector[span]) for span in self._weights))

    def distance(self, a: Tensor, b: Tensor) -> float:
        return math.hypot(*(blocks.distance(a[span], b[span]) for span in self._weights))

    def gram(self, vectors: Sequence[Tensor], centre: Tensor) -> np.ndarray:
        """Inner products of the vectors' differences from `centre`."""
        parts = [blocks.gram([v[span] for v in vectors], centre[span]) for span in self._weights]
        return np.sum(parts, axis=0)

    def largest_gaps(self, a: Tensor, b: Tensor, count: int = 1) -> list[float]:
        """The `count` largest absolute differences, the largest first."""
        gaps = torch.cat([blocks.largest_gaps(a[span], b[span], count) for span in self._weights])
        return gaps.topk(min(count, len(gaps))).values.tolist()

    def statistics_of(self, vector: Tensor) -> Tensor:
        return torch.cat([vector[entry.span] for entry in self.statistics])

    def joined(self, weights: Tensor, statistics: Tensor) -> Tensor:
        """The inverse of `weights` and `statistics_of`."""
        vector = self.blank(weights.device)
        for spans, values in (
            (self._weights, weights),
            ([entry.span for entry in self.statistics], statistics),
        ):
            parts = values.split([span.stop - span.start for span in spans])
            for span, part in zip(spans, parts, strict=True):
                vector[span] = part
        return vector

    def fault(self, vector: Tensor, limit: float = float("inf")) -> str | None:
        """Why no model should take this vector. Running statistics are not held to `limit`."""
        largest = magnitude(vector)
        if not largest < float("inf"):
            return "non-finite values"
        if largest > limit and any(magnitude(vector[span]) > limit for span in self._weights):
            return f"values beyond the limit of {limit:g}"
        for entry in self._variances:
            if bool((vector[entry.span] < 0).any()):
                return f"a negative variance in {entry.name}"
        return None

    def repair(self, vector: Tensor) -> Tensor:
        """Raises the variances that noise or extrapolation pushed below zero."""
        if any(bool((vector[entry.span] < 0).any()) for entry in self._variances):
            vector = vector.clone()
            for entry in self._variances:
                vector[entry.span].clamp_(min=0)
        return vector


def _matching(model: nn.Module, patterns: Sequence[str]) -> frozenset[str]:
    """The names in the `state_dict` that match, and all other names of the same tensors."""
    tensors = model.state_dict(keep_vars=True) if patterns else {}
    chosen = set()
    for pattern in patterns:
        if not (names := [name for name in tensors if fnmatchcase(name, pattern)]):
            raise InputError(
                f"'local' has {brief(pattern)}, which matches no name in the model's state_dict: "
                f"{listed(tensors)}. Write a pattern such as 'head.*'."
            )
        chosen |= {id(tensors[name]) for name in names}
    return frozenset(name for name, tensor in tensors.items() if id(tensor) in chosen)


def shared_parameters(model: nn.Module, schema: Schema, trainable: bool) -> list[Tensor]:
    """The trainable or the frozen parameters, without those that a site keeps to itself."""
    return [
        parameter
        for name, parameter in model.named_parameters()
        if parameter.requires_grad == trainable and name not in schema.personal
    ]


def _require_real(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor) or tensor.is_complex() or tensor.layout != torch.strided:
        raise InputError(
            f"The model's '{name}' is not a dense, real tensor, so it cannot travel. Store it as "
            "one, or as a buffer with persistent=False."
        )
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise InputError(
            f"The model's '{name}' has no values yet. Load its weights or, if it is a lazy "
            "module, run one batch through the model first."
        )


def _is_within(tensor: Tensor, limit: float) -> bool:
    return not (tensor.is_floating_point() and tensor.numel()) or magnitude(tensor) <= limit


def checksum(tensors: Iterable[Tensor]) -> str:
    """XXH3-64 of the tensors' bytes, end to end."""
    total = xxhash.xxh3_64()
    for tensor in tensors:
        total.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return total.hexdigest()


def sum_of_bits(tensor: Tensor) -> int:
    """It shows a change without a copy to the host. torch's own counter misses one through
    `.data`."""
    whole = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
    return int(tensor.detach().view(whole).sum(dtype=whole))


def sums_of_bits(model: nn.Module) -> dict[str, int]:
    return {name: sum_of_bits(tensor) for name, tensor in model.state_dict().items()}


def changed_since(sums: dict[str, int], model: nn.Module) -> list[str]:
    """The names of the tensors that have changed since `sums_of_bits` gave these."""
    now = sums_of_bits(model)
    return [name for name in sums if sums[name] != now.get(name)]


def magnitude(values: Tensor) -> float:
    """The largest absolute value, or NaN if there is one. It is far quicker than `isfinite`."""
    low, high = torch.aminmax(values)
    return float(torch.maximum(-low, high))


def generator(seed: int) -> torch.Generator:
    """A CPU stream, so that draws are the same whichever device uses them."""
    return torch.Generator().manual_seed(seed)
