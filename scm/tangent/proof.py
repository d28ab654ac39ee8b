"""Forward mode is silent where a network loses its tangent, so a user's network is checked when it first runs."""

import inspect
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from scm.errors import UserError
from scm.runtime.hardware import autocast, compute_dtype, true_fp32
from scm.runtime.randomness import forked
from scm.tangent import compiling, difference, kernels, probing
from scm.tangent.forward_mode import eagerly
from scm.tangent.jvp import call, differenced, tangent_alone, uncompiled
from scm.tangent.jvp import jvp as unproven_jvp
from scm.tangent.modules import PairNet, is_ours
from scm.tangent.pair import Pair

TOLERANCE = 0.02
PLACES = 1.19373, 0.35719  # of the times: not round, or they would lie on the knots of a network's tables
REACH = 0.3  # how far each moves from its place
WIDTHS = [REACH / 4**power for power in (4, 5, 3, 6, 2, 7, 1, 0)]  # of the differences, the likeliest to fit first
ROUNDING = {"round", "floor", "ceil", "trunc", "fix", "floor_divide", "floordiv", "sign", "bucketize", "searchsorted"}
LEAVING = {"detach", "data", "item", "tolist", "numpy", "int", "float", "long", "short", "to", "type", "tensor", "div"}
_proven: WeakSet[nn.Module] = WeakSet()


def jvp(net: nn.Module, x: Tensor, t: Tensor, dx: Tensor, dt: Tensor, cond: Any = None) -> tuple[Tensor, Tensor]:
    """F = net(x, t, cond), which keeps its graph, and J = dF/dx dx + dF/dt dt, which has none.

    The first call on a module of yours compares J with finite differences, and refuses the module if they differ.
    """
    inner = uncompiled(net)
    if inner not in _proven and not x.is_meta:
        if not (isinstance(inner, PairNet) and is_ours(inner)):
            with compiling.paused():
                eagerly(_prove, inner, x.detach(), t.detach(), cond)
        trust(inner)
    return unproven_jvp(net, x, t, dx, dt, cond)


def trust(net: nn.Module) -> None:
    """For a network whose twin has passed."""
    _proven.add(uncompiled(net))


class _Line:
    """The network along a line through its inputs, on which only x or only t moves."""

    def __init__(self, net: nn.Module, x: Tensor, t: Tensor, cond: Any, axis: str) -> None:
        self.net = net
        self.cond = cond
        self.axis = axis
        self.x = x
        self.t = torch.linspace(*PLACES, t.numel(), dtype=t.dtype, device=t.device).reshape(t.shape)
        self.dx = torch.randn_like(x) if axis == "x" else None
        self.dt = torch.ones_like(t) if axis == "t" else None
        self.rounding = torch.finfo(x.dtype).eps  # of the coarsest type that was seen
        self.suspect: str | None = None  # the first operation that dropped the tangent

    def inputs(self, s: float) -> tuple[Tensor, Tensor]:
        return (self.x, self.t + s) if self.dx is None else (self.x + s * self.dx, self.t)

    def value(self, s: float) -> Tensor:
        with forked(self.x.device):
            return call(self.net, *self.inputs(s), self.cond).cpu().double()

    def tangent(self, s: float) -> Tensor:
        x, t = self.inputs(s)
        J = tangent_alone(self.net, Pair(x, self.dx), Pair(t, self.dt), self.cond, self.watch)
        return torch.zeros((), dtype=torch.float64) if J is None else J.cpu().double()

    def watch(self, operation: Any, args: Any, result: Any) -> None:
        if isinstance(result, Tensor) and result.is_floating_point():
            self.rounding = max(self.rounding, torch.finfo(result.dtype).eps)
        name = getattr(operation, "__name__", "")
        name = (operation.__self__.__name__ if name == "__get__" else name).strip("_")
        if self.suspect or name not in ROUNDING | LEAVING or not any(map(_moves, args)):
            return
        if name in ROUNDING or not _moves(result):
            self.suspect = f"`{name}` in {_users_line()}"


def _moves(x: Any) -> bool:
    tangent = forward_ad.unpack_dual(x).tangent if isinstance(x, Tensor) and x.is_floating_point() else None
    return tangent is not None and bool(tangent.any())


def _users_line() -> str:
    libraries = str(Path(torch.__file__).parent), str(Path(__file__).parent)
    frame = next(frame for frame in inspect.stack() if not frame.filename.startswith(libraries))
    return f"{frame.filename}:{frame.lineno} (`{''.join(frame.code_context or []).strip()}`)"


def _prove(net: nn.Module, x: Tensor, t: Tensor, cond: Any) -> None:
    """It leaves no trace. Differences are in fp32, unless half-precision weights may need the caller's autocast."""
    full = difference.is_full_precision(net, x)
    precision: Any = autocast("fp32", x.device) if full and compute_dtype(x) != x.dtype else nullcontext()
    if compute_in_fp32 := getattr(net, "compute_in_fp32", None):  # a pipeline's network can, whatever its weights
        precision = compute_in_fp32(x.device)
    buffers = [buffer.data for buffer in net.buffers()]
    with probing.apart(x.device), kernels.allowed(False), probing.without_zeros(net), probing.restored(buffers):
        with torch.no_grad(), precision, true_fp32():
            for axis in getattr(net, "exact_axes", ("x", "t")):  # a pipeline's time is differenced on purpose
                _check_along(_Line(net, x, t, cond, axis))
        if torch.is_grad_enabled():
            _check_with_gradients(net, x, t, cond)


def _check_along(line: _Line) -> None:
    problem = _wrong_slope(line) or (line.axis == "t" and (line.suspect or line.net in differenced) and _jump(line))
    if problem:
        usual = "a detach, a cast to an integer, a detour through NumPy, TorchScript, or a function's own jvp"
        cause = f"It is lost at {line.suspect}" if line.suspect else f"Look for {usual}"
        raise UserError(
            f"{type(line.net).__name__} has no true tangent along {line.axis}: {problem}. {cause}."
            f" Consistency training needs a network that is smooth in {line.axis}"
        )


def _check_with_gradients(net: nn.Module, x: Tensor, t: Tensor, cond: Any) -> None:
    """TorchScript that has run before keeps a graph for training, and that one drops tangents."""
    with torch.jit.optimized_execution(True):
        for _ in range(2):  # or it could make that graph later
            call(net, x, t, cond)
    direction = (torch.randn_like(x), torch.ones_like(t))
    found = []
    for gradients in (False, True):
        with forked(x.device), torch.set_grad_enabled(gradients):
            found.append(unproven_jvp(net, x, t, *direction, cond)[1].float())
    if _apart(*found) > TOLERANCE + 8 * torch.finfo(compute_dtype(x)).eps:
        cause = "Look for a part that is scripted or traced by TorchScript, and give the plain module"
        raise UserError(f"{type(net).__name__} has no true tangent while gradients are on. {cause}")


def _wrong_slope(line: _Line) -> str | None:
    """A difference counts against the tangent only if rounding cannot explain it, and a narrower one bears it out."""
    J = line.tangent(0)
    size = line.value(0).norm()
    noise = 8 * line.rounding * size
    if not J.any():
        change = max((line.value(s) - line.value(0)).norm() for s in (-REACH, REACH))
        repeats = (line.value(0) - line.value(0)).norm()  # not 0 if it draws from a generator of its own
        moves = change > min(noise, 1e-3 * size) + 3 * repeats
        return f"its output changes with {line.axis}, yet dF/d{line.axis} is 0" if moves else None
    slopes = {}
    for h in WIDTHS:
        change = line.value(h) - line.value(-h)
        if _apart(change / (2 * h), J) < TOLERANCE:
            return None
        if change.norm() > noise:
            slopes[h] = change / (2 * h)
    neighbours = [(slopes[a], slopes[b]) for a, b in pairwise(sorted(WIDTHS)) if a in slopes and b in slopes]
    if not neighbours:
        return None
    narrow, wide = min(neighbours, key=lambda pair: _apart(*pair))
    error = _apart(narrow, J)
    wrong = error > TOLERANCE + 3 * _apart(narrow, wide)
    return f"dF/d{line.axis} is {error:.0%} off its finite difference" if wrong else None


def _apart(a: Tensor, b: Tensor) -> float:
    return float((a - b).norm() / torch.maximum(a.norm(), b.norm()))


def _jump(line: _Line) -> str | None:
    """A rounded time agrees with every narrow difference. So bisect towards the change that no slope explains."""
    known: dict[float, tuple[Tensor, Tensor]] = {}

    def at(s: float) -> tuple[Tensor, Tensor]:
        if s not in known:
            known[s] = line.value(s), line.tangent(s)
        return known[s]

    def unexplained(ends: tuple[float, float]) -> float:
        (F_a, J_a) = at(ends[0])
        (F_b, J_b) = at(ends[1])
        h = ends[1] - ends[0]
        return float((F_b - F_a - h * (J_a + J_b) / 2).norm())

    low, high = -REACH, REACH
    while high - low > 2e-6:
        middle = (low + high) / 2
        low, high = max((low, middle), (middle, high), key=unexplained)
    F, J = at(low)
    step = unexplained((low, high))
    jumps = step > 100 * line.rounding * F.norm() + 3 * (high - low) * J.norm()
    return "its output moves in steps, which dF/dt does not see" if jumps else None
