"""A step on the meta device, which allocates nothing: its types as on a real one, its peak, its arithmetic."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from scm.runtime.hardware import compute_dtype
from scm.tangent.probing import mapped, tensors

PRODUCTS = functional.linear, torch.conv2d, torch.conv3d, torch.matmul, Tensor.matmul
_layouts: dict[Any, Any] = {}  # of the tensor that an operation makes, by its arguments


class AsOnDevice(TorchFunctionMode):
    """The meta device has neither autocast nor a fused attention."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        attends = func is functional.scaled_dot_product_attention
        if attends or func in PRODUCTS:
            args, kwargs = mapped(cast, (args, kwargs))
        return run_fused_attention(*args, **kwargs or {}) if attends else func(*args, **kwargs or {})


def backward(loss: Tensor) -> None:
    """PyTorch's public calls leave `AsOnDevice` first, and recomputed blocks need it."""
    options = {"allow_unreachable": True, "accumulate_grad": True}
    torch.autograd.graph._engine_run_backward((loss,), (torch.ones_like(loss),), False, False, (), **options)


def cast(x: Tensor) -> Tensor:
    return x.to(compute_dtype(x)) if x.is_floating_point() else x


def run_fused_attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, None, True)[0]


class Meter(TorchDispatchMode):
    """By PyTorch's formulas. Its own counter hooks every module, and so would count the unfused layers."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0
        self.peak = 0  # bytes, of the tensors that were made meanwhile
        self.held = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        from torch.utils.flop_counter import flop_registry

        result = shaped(func, args, kwargs or {})
        if formula := flop_registry.get(func.overloadpacket):
            self.flops += formula(*args, **kwargs or {}, out_val=result)
        given = _storages((args, kwargs))
        for key, storage in _storages(result).items():
            if key not in given:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.held += size
        self.peak = max(self.peak, self.held)


def shaped(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """An operation's result. PyTorch works out most shapes in Python, and blocks repeat, so each answer is kept."""
    if func.is_view or func._schema.is_mutable:
        return func(*args, **kwargs)
    key = func, _described([args, *kwargs.items()]), torch.get_default_dtype()
    if key in _layouts:
        shape, strides, dtype = _layouts[key]
        return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    result = func(*args, **kwargs)
    is_new = isinstance(result, Tensor) and id(result.untyped_storage()) not in _storages(args)
    if is_new and not result._is_zerotensor() and all(x.is_meta for x in tensors([result, args])):
        _layouts[key] = result.shape, result.stride(), result.dtype
    return result


def _described(x: Any) -> Any:
    if isinstance(x, Tensor):
        return x.shape, x.stride(), x.dtype, x.is_meta
    return tuple(map(_described, x)) if isinstance(x, list | tuple) else (type(x), x)


def _storages(tree: Any) -> dict[int, Any]:
    return {id(storage): storage for storage in map(Tensor.untyped_storage, tensors(tree))}
