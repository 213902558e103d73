"""A device that computes on the CPU and, like a GPU, refuses to mix its tensors with the CPU's.

Registering it changes the whole process, so only `device_check.py --stand-in` imports this.
"""

import weakref
from functools import cache

import torch
import transformers
from torch.utils import _python_dispatch, backend_registration

backend_registration._setup_privateuseone_for_python_backend("standin")
DEVICE, CPU, aten = torch.device("standin", 0), torch.device("cpu"), torch.ops.aten
_TRANSFERS = {aten.copy_.default, aten._to_copy.default}
_TAKE_CPU_INDICES = {aten.index.Tensor, aten.index_put_.default, aten._index_put_impl_.default}


class _Memory:
    """The bytes that tensors on the device hold now, and the most that they have held."""

    def __init__(self):
        self.now = self.peak = 0
        self._counted = weakref.WeakSet()

    def count(self, storage):
        if storage not in self._counted:
            self._counted.add(storage)
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())

    def _add(self, size):
        self.now += size
        self.peak = max(self.peak, self.now)


MEMORY = _Memory()


class OnDevice(torch.Tensor):
    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=DEVICE, **layout
        )
        tensor.values_ = values
        MEMORY.count(values.untyped_storage())
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _run(operator, *args, **kwargs or {})

    def __deepcopy__(self, memo):
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        twin._is_param = getattr(self, "_is_param", False)
        return twin

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch._C.TensorBase.data.__set__(self, other)
        self.values_ = other.values_

    def tolist(self):
        return self.values_.tolist()


def _mapped(function, value):
    """torch's own functions for nested arguments would take most of an operator's time."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([_mapped(function, each) for each in value])
    return value


@cache
def _has_alias(operator):
    return any(each.alias_info for each in (*operator._schema.arguments, *operator._schema.returns))


def _run(operator, *args, **kwargs):
    def require_on_device(tensor):
        if not isinstance(tensor, OnDevice) and tensor.ndim:
            raise RuntimeError(f"{operator} got tensors on two devices")

    def unwrapped(tensor):
        return tensor.values_ if isinstance(tensor, OnDevice) else tensor

    if operator not in _TRANSFERS:
        indexes = operator in _TAKE_CPU_INDICES
        _mapped(require_on_device, (args[0], args[2:]) if indexes else (*args, *kwargs.values()))
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{operator} got a generator of the CPU")
    keywords = {name: _mapped(unwrapped, value) for name, value in kwargs.items()}
    keywords |= {"device": CPU} if "device" in kwargs else {}
    result = operator(*_mapped(unwrapped, args), **keywords)
    if kwargs.get("device") == CPU:
        return result
    if operator is aten.copy_.default:
        return args[0]
    result = _mapped(OnDevice, result)
    if not _has_alias(operator):
        return result
    return _python_dispatch.return_and_correct_aliasing(operator, args, kwargs, result)


def _made(operator):
    def make(*args, **kwargs):
        return OnDevice(operator(*args, **kwargs | {"device": CPU, "pin_memory": None}))

    return make


_library = torch.library.Library("aten", "IMPL")
for _name in (
    "empty.memory_format",
    "empty_strided",
    "arange",
    "arange.start",
    "arange.start_step",
):
    _packet, _, _overload = _name.partition(".")
    _library.impl(
        _name, _made(getattr(getattr(aten, _packet), _overload or "default")), "PrivateUse1"
    )


def _copy_from(source, target, non_blocking=False):
    getattr(target, "values_", target).copy_(getattr(source, "values_", source))
    return target


_library.impl("_copy_from", _copy_from, "PrivateUse1")


torch.standin.get_amp_supported_dtype = lambda: [torch.bfloat16]
# transformers chooses kernels by the type of the device, and knows none for this one.
transformers.PreTrainedModel.set_use_kernels = lambda *_, **__: None
