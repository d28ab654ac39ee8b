"""The rules that save memory must change nothing else: PyTorch's own forward mode is the reference."""

from functools import partial

import pytest
import torch
from helpers import error
from torch.nn import functional

from benchmarks import foreign
from benchmarks.timing import peak_memory
from scm.tangent import lean
from scm.tangent.forward_mode import on_pairs
from scm.tangent.pair import Pair

COUNTS = torch.arange(4)


def changed_in_place(make):
    """The result, and then the input that it may or may not share its memory with."""

    def function(x, y):
        x = x.sin()
        made = make(x)
        made *= y.sum()
        return torch.cat([made.flatten(), x.flatten()])

    return function


CASES = {
    "sums": lambda x, y: (1 + x) + y[0] + torch.add(x, y, alpha=3) + (x[:1] + torch.ones(3, 4)) + (COUNTS + y),
    "products": lambda x, y: 2 * x * y[:, :1] * x * COUNTS * torch.mul(input=y, other=x) * y.sum(),
    "a constant first": lambda x, y: torch.full((2, 3, 4), 0.3) * x + (torch.ones(2, 1, 4) + y),
    "mixed types": lambda x, y: (x.float() * y + y.float()).float(),
    "complex": lambda x, y: torch.view_as_real(x * torch.complex(y, x) + y),
    "activations": lambda x, y: functional.gelu(x) + functional.gelu(y, approximate="tanh") + functional.silu(x).tanh(),
    "others": lambda x, y: (x - y) ** 2 / (2 + y.square()) - x.sigmoid().pow(y) + functional.relu(y),
    "matrix products": lambda x, y: torch.matmul(x, y.T) @ x + x[None].bmm(torch.ones_like(y).T[None]) @ y[:, :1],
    "a padding": lambda x, y: functional.pad(x, (1, 0), value=1.0) * functional.pad(y, (0, 1), "reflect"),
    "an upsampling": lambda x, y: functional.interpolate((x * y)[None], scale_factor=2.0, mode="linear"),
    "copies": lambda x, y: x.T.reshape((3, 4)) * y.T.contiguous().view(3, 4) + COUNTS.type_as(x) + COUNTS.to(y),
    "a cast to integers": lambda x, y: x * (5 * y).to(torch.long),
    "joins": lambda x, y: torch.stack((torch.cat([x, COUNTS[None], y], dim=0), torch.cat(tensors=(y, x, x[:1]))), 1),
    "an activation in place": lambda x, y: [h := x * y, functional.silu(h, True)][0],
    "a sum in place": changed_in_place(lambda x: x + 1),
    "a view in place": changed_in_place(lambda x: x.reshape(-1)),
    "a copy in place": changed_in_place(lambda x: x.T.reshape(-1)),
    "no cast in place": changed_in_place(lambda x: x.to(x.dtype).contiguous()),
    "layer norm": lambda x, y: functional.layer_norm(x.T.T, (4,), COUNTS + 0.5 * torch.ones(4, dtype=x.dtype)),
    "a norm's moving weights": lambda x, y: functional.layer_norm(x, (3, 4), y, y.cos()),
}


@pytest.mark.cpu
@pytest.mark.parametrize("x_is_trained", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_value_tangent_and_gradient_are_pytorchs(name, x_is_trained, monkeypatch):
    monkeypatch.setattr(lean, "FEWEST", 0)
    values = [torch.randn(3, 4, dtype=torch.float64, requires_grad=trained) for trained in (x_is_trained, True)]
    tangents = torch.randn(2, 3, 4, dtype=torch.float64)
    found = on_pairs(CASES[name], list(map(Pair, values, tangents.clone())), name)
    value, tangent = torch.func.jvp(CASES[name], tuple(values), tuple(tangents))
    assert found.value.dtype == value.dtype and error(found.value, value) < 1e-6
    assert error(found.tangent, tangent) < 1e-6
    if x_is_trained:
        pull = torch.randn_like(value)
        ours, plain = (torch.autograd.grad(y, values, pull, materialize_grads=True) for y in (found.value, value))
        assert error(torch.stack(ours), torch.stack(plain)) < 1e-6


@pytest.mark.cpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_gelu_is_as_near_to_the_exact_one_as_its_type_allows_far_from_zero_too(dtype):
    x = torch.cat([torch.linspace(-12, 12, lean.FEWEST), torch.tensor([-6e4, 6e4])]).to(dtype).requires_grad_()
    gelu = partial(functional.gelu, approximate="tanh")
    found = on_pairs(gelu, [Pair(x, torch.ones_like(x))], "gelu")
    value, slope = torch.func.jvp(gelu, (x.double(),), (torch.ones_like(x).double(),))
    (gradient,) = torch.autograd.grad(found.value.sum(), x)
    near = partial(torch.allclose, rtol=torch.finfo(dtype).eps, atol=5e-6)
    assert near(found.value.double(), value) and near(found.tangent.double(), slope) and near(gradient.double(), slope)


@pytest.mark.cpu
def test_a_diffusers_transformer_needs_little_more_memory_than_in_its_plain_step():
    plain, ours, _ = foreign.contenders(side=32, batch=2, width=128, layers=6)
    ours.run()  # its first call checks the tangent
    assert peak_memory(ours.run) < 1.15 * peak_memory(plain.run)
