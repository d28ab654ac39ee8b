"""Rules for cheap operations, which PyTorch gets right, but with the tangents kept until the pass ends.

Autograd saves a dual tensor whole, and a tensor that PyTorch's own rule made lives on in each view of it. Here a value
is made from values alone, so a tangent is freed as soon as the network lets go of its tensor.

Each rule takes an operation and its arguments, with a pair for each tensor. It gives a pair whose tangent is a new
tensor, since the network may change that in place, or None to leave the case to PyTorch.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from scm.tangent.gelu import tanh_gelu
from scm.tangent.pair import Pair, dual_of, pair_of, total

Operation = Callable[..., Tensor]
FEWEST = 2**14  # values; on less, a rule costs more time than its memory is worth


def _each(change: Callable[[Any], Any], args: Any) -> list[Any]:
    """Of the arguments, and inside a list among them. This is many times quicker than a pytree."""
    return [_each(change, x) if type(x) in (list, tuple) else change(x) for x in args]


def _among[T](args: Iterable[Any], kind: type[T]) -> list[T]:
    return [x for arg in args for x in (arg if type(arg) in (list, tuple) else [arg]) if isinstance(x, kind)]


def _value(x: Any) -> Any:
    return x.value if isinstance(x, Pair) else x


def _constant(x: Any) -> Any:
    return x.value.detach() if isinstance(x, Pair) else x


def _tangent(x: Any) -> Any:
    return x.tangent if isinstance(x, Pair) else None


def _are_two_numbers(args: Any, options: Any) -> bool:
    return len(args) == 2 and not options and all(isinstance(x, Pair | float | int) for x in args)


def _sum(_: Operation, *args: Any, **options: Any) -> Pair | None:
    if not _are_two_numbers(args, options):
        return None
    (a, b), (da, db) = map(_value, args), map(_tangent, args)
    y = a + b
    if da is None or db is None:
        return Pair(y, torch.empty_like(y).copy_(db if da is None else da))
    return Pair(y, da + db)


def _product(_: Operation, *args: Any, **options: Any) -> Pair | None:
    if not _are_two_numbers(args, options):
        return None
    y = _value(args[0]) * _value(args[1])
    (a, b), (da, db) = map(_constant, args), map(_tangent, args)
    if da is None:
        return Pair(y, a * db)
    return Pair(y, da * b if db is None else (da * b).addcmul_(a, db))


def _matrix_product(product: Operation, *args: Any, **options: Any) -> Pair | None:
    if not _are_two_numbers(args, options):
        return None
    (a, b), (da, db) = map(_constant, args), map(_tangent, args)
    tangent = total(None if da is None else product(da, b), None if db is None else product(a, db))
    return Pair(product(*map(_value, args)), tangent)


def _gelu(gelu: Operation, x: Pair, **options: Any) -> Pair:
    if x.value.is_cpu and options.get("approximate") == "tanh":
        return tanh_gelu(x)
    return x.chain(gelu(x.value, **options), lambda x, dx: torch.ops.aten.gelu_backward(dx, x, **options))


def _copy(operation: Operation, x: Pair, *args: Any, **options: Any) -> Pair | None:
    """Where the operation makes no copy, only PyTorch can keep the view and its base in step."""
    others = _each(_constant, args)
    y = operation(x.value, *others, **options)
    if x.tangent is None or y._is_view() or not y.is_floating_point():
        return None
    return Pair(y, operation(x.tangent, *others, **options))


def _joined(operation: Operation, parts: list[Pair], *args: Any, **options: Any) -> Pair:
    values, tangents = [x.value for x in parts], [x.dense() for x in parts]
    return Pair(operation(values, *args, **options), operation(tangents, *args, **options))


def _twice(operation: Operation, *args: Any, **options: Any) -> Pair | None:
    """Once for autograd, and once for PyTorch's own rule."""
    if options.get("inplace"):
        return None
    duals = _each(lambda x: dual_of(Pair(x.value.detach(), x.tangent)) if isinstance(x, Pair) else x, args)
    return Pair(operation(*_each(_value, args), **options), pair_of(operation(*duals, **options)).tangent)


def _on_duals(rule: Callable[..., Pair | None], operation: Operation, *args: Any, **options: Any) -> Pair | None:
    if not torch.is_grad_enabled() or all(x.numel() < FEWEST for x in _among(args, Tensor)):
        return None
    if _among(options.values(), Tensor):
        return None
    given = _each(lambda x: pair_of(x) if isinstance(x, Tensor) else x, args)
    pairs = _among(given, Pair)
    if all(x.tangent is None for x in pairs) or any(x.value.is_complex() for x in pairs):
        return None
    return rule(operation, *given, **options)


_NAMES: dict[Callable[..., Pair | None], str] = {
    _sum: "add __add__ __radd__",
    _product: "mul __mul__ __rmul__",
    _matrix_product: "matmul __matmul__ bmm",
    _gelu: "gelu",
    _copy: "reshape flatten contiguous to type_as float",
    _joined: "cat concat stack",
    _twice: "sub __sub__ div __truediv__ pow __pow__ square silu relu sigmoid tanh pad interpolate",
}
LEAN = {
    operation: partial(_on_duals, rule, operation)
    for rule, names in _NAMES.items()
    for name in names.split()
    for home in (torch, Tensor, functional)
    if callable(operation := getattr(home, name, None))
}
