"""Any code under PyTorch's dual tensors, with some operations redirected to our rules."""

import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import overrides
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import _pytree as pytree

from scm.errors import UserError
from scm.tangent.pair import as_duals, as_pairs, dual_of, is_pair
from scm.tangent.rules import ANY_ATTENTION, RULES

Watch = Callable[[Any, Any, Any], None]  # sees each operation, its arguments and its result

warnings.filterwarnings("ignore", "`torch.jit.script` is", module=r"torch\.")  # PyTorch's own forward rules use it


class Checkpointing(Exception):
    """The code uses PyTorch's activation checkpointing, which cannot run under dual tensors."""


class NoRule(UserError):
    """The code has an operation without a forward-mode rule."""


def on_pairs(function: Callable[..., Any], args: Any, name: str, watch: Watch | None = None) -> Any:
    """`function(*args)`, for a function on tensors. Pairs stand for the tensors of floats, in `args` and the result.

    `name` is what an error calls the function.
    """
    moving = any(is_pair(x) and x.tangent is not None for x in pytree.tree_leaves(args, is_leaf=is_pair))
    if not moving:
        return as_pairs(function(*as_duals(args)))

    def work() -> Any:
        level = forward_ad.dual_level() if forward_ad._current_level < 0 else nullcontext()
        with level, forward_ad._set_fwd_grad_enabled(True), sdpa_kernel(SDPBackend.MATH):
            duals = as_duals(args)
            with _Redirect(watch):
                result = function(*duals)
            return as_pairs(result)

    try:
        return eagerly(work)  # a compiled graph would drop the tangents
    except (NotImplementedError, RuntimeError) as error:
        if named := re.search(r"forward AD with (\S+)", str(error)):
            operation = named[1]
        elif "implement the jvp function" in str(error):
            caller = _caller(error)
            if "_NoopSaveInputs" in (caller.line or ""):  # with which torch 2.11 begins a checkpoint
                raise Checkpointing from error
            operation = f"the autograd.Function applied in {caller.filename}:{caller.lineno} (`{caller.line}`)"
        else:
            raise
        raise NoRule(f"{name} uses {operation}, which has no forward-mode rule") from error


def is_redirected() -> bool:
    """Whether the caller runs in forward mode under `on_pairs`."""
    return forward_ad._current_level >= 0 and isinstance(overrides._get_current_function_mode(), _Redirect)


@contextmanager
def suspended() -> Iterator[None]:
    """For code that takes pairs itself, and may be called from a function under `on_pairs`."""
    with ExitStack() as stack:
        if is_redirected():
            stack.enter_context(overrides._pop_mode_temporarily())
            stack.enter_context(sdpa_kernel(ANY_ATTENTION))
        yield


def eagerly[T](work: Callable[..., T], *args: Any) -> T:
    """Call `work` with all that is compiled or scripted running as it was written."""
    with torch.jit.optimized_execution(False):
        if "torch._dynamo" not in sys.modules:  # so nothing is compiled, and importing it takes seconds
            return work(*args)
        return torch.compiler.disable(_uncompiled_call)(work, *args)


def _uncompiled_call[T](work: Callable[..., T], *args: Any) -> T:
    with torch.compiler.set_stance("force_eager"):
        return work(*args)


def _caller(error: Exception) -> traceback.FrameSummary:
    *_, frame = (frame for frame in traceback.extract_tb(error.__traceback__) if "autograd" not in frame.filename)
    return frame


class _Redirect(overrides.TorchFunctionMode):
    def __init__(self, watch: Watch | None) -> None:
        super().__init__()
        self.watch = watch

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
        if hooks and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint" and torch.is_grad_enabled():
            raise Checkpointing
        kwargs = kwargs or {}
        if func in RULES and (ruled := RULES[func](*args, **kwargs)) is not None:
            result = dual_of(ruled)
        elif func in (functional.scaled_dot_product_attention, functional.multi_head_attention_forward):
            with sdpa_kernel(SDPBackend.MATH):  # the one back end with a forward rule, whichever the network pins
                result = func(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
        if self.watch:
            self.watch(func, args, result)
        return result
