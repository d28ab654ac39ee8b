"""A loss on a tangent that has no autograd graph raises, and every other use of forward mode works."""

import pytest
import torch
from helpers import error, flat, make_net
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

import scm


class BlockNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Sequential(nn.Linear(8, 8), nn.SiLU())])

    def forward(self, x, t):
        return self.blocks[0](x * t[:, None, None, None])


NETWORKS = {
    "unet": lambda: make_net(width=16, multipliers=[1], blocks=1),
    "edm2": lambda: make_net(name="edm2", width=16, multipliers=[1], blocks=1),
    "mlp": lambda: make_net((3, 8, 8), name="mlp", width=16),
    "dit": lambda: make_net(name="dit", width=16, head_width=8, blocks=1),
    "recomputed": lambda: scm.blockwise(BlockNetwork(), recompute=True),
}


@pytest.fixture(params=NETWORKS)
def net(request):
    return NETWORKS[request.param]().eval()


@pytest.fixture
def inputs():
    """x, t, dx and dt."""
    return torch.randn(2, 3, 8, 8), torch.rand(2), torch.randn(2, 3, 8, 8), torch.ones(2)


def run_forward_ad(net, x, t, dx, dt):
    with forward_ad.dual_level(), sdpa_kernel(SDPBackend.MATH):
        return forward_ad.unpack_dual(net(forward_ad.make_dual(x, dx), forward_ad.make_dual(t, dt)))


def test_a_loss_on_the_tangent_raises(net, inputs):
    value, tangent = run_forward_ad(net, *inputs)
    with pytest.raises(scm.UserError, match="not differentiable"):
        torch.autograd.grad(value.sum() + tangent.square().sum(), list(net.parameters()), allow_unused=True)


def test_a_gradient_for_the_input_tangent_of_a_frozen_network_raises(net, inputs):
    inputs[2].requires_grad_()
    _, tangent = run_forward_ad(net.requires_grad_(False), *inputs)
    with pytest.raises(scm.UserError, match="not differentiable"):
        tangent.sum().backward()


def test_a_detached_tangent_gives_the_gradient_of_scm_jvp(net, inputs):
    gradients = []
    for value, tangent in run_forward_ad(net, *inputs), scm.jvp(net, *inputs):
        loss = (value * tangent.detach()).sum()
        gradients.append(flat(torch.autograd.grad(loss, list(net.parameters()), materialize_grads=True)))
    assert error(*gradients) < 1e-5


def test_no_grad_mode_gives_a_plain_tangent(net, inputs):
    with torch.no_grad():
        _, tangent = run_forward_ad(net, *inputs)
    assert not tangent.requires_grad
    assert error(tangent, scm.jvp(net, *inputs)[1]) < 1e-5


def test_torch_func_jvp_gives_the_tangent_and_raises_on_its_gradient(inputs):
    net = NETWORKS["dit"]().eval()
    with sdpa_kernel(SDPBackend.MATH):
        _, tangent = torch.func.jvp(net, inputs[:2], inputs[2:])
    assert error(tangent, scm.jvp(net, *inputs)[1]) < 1e-5
    with pytest.raises(scm.UserError, match="not differentiable"):
        tangent.sum().backward()
