"""Points a copied model's patched `forward` at the copy.

`copy.deepcopy` shares functions. So a `forward` that a trainer has wrapped in a closure, as TRL and
Accelerate do, would go on running the original's weights.
"""

from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn


def rebind_forwards(twin: nn.Module, copies: dict[int, Any]) -> None:
    """`copies` is the memo with which `copy.deepcopy` has made `twin`."""
    for module in twin.modules():
        if "forward" in vars(module):
            vars(module)["forward"] = _rebound(vars(module)["forward"], copies, frozenset())


def _rebound(value: Any, copies: dict[int, Any], within: frozenset[int]) -> Any:
    """The value itself, unless it is or calls a part of the original. `within` ends recursion."""
    if isinstance(value, nn.Module | nn.Parameter):
        return copies.get(id(value), value)
    if not callable(value) or isinstance(value, type) or id(value) in within:
        return value
    parts = _parts_of(value)
    new = [_rebound(part, copies, within | {id(value)}) for part in parts]
    is_same = all(ours is theirs for ours, theirs in zip(new, parts, strict=True))
    return value if is_same else _with_parts(value, new)


def _parts_of(call: Any) -> list[Any]:
    match call:
        case MethodType():
            return [call.__func__, call.__self__]
        case partial():
            return [call.func, *call.args]
        case FunctionType():
            return [_content(cell) for cell in call.__closure__ or ()]
    return list(getattr(call, "__dict__", {}).values())


def _with_parts(call: Any, parts: list[Any]) -> Any:
    match call:
        case MethodType():
            return MethodType(*parts)
        case partial():
            new: Any = partial(parts[0], *parts[1:], **call.keywords)
        case FunctionType():
            cells = tuple(map(CellType, parts))
            new = FunctionType(call.__code__, call.__globals__, None, call.__defaults__, cells)
            new.__kwdefaults__ = call.__kwdefaults__
        case _:
            new = object.__new__(type(call))
            vars(new).update(zip(vars(call), parts, strict=True))
            return new
    vars(new).update(vars(call))
    return new


def _content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The enclosing function never set that variable.
        return None
