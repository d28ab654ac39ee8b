"""A user's network gets its true tangent, or is refused with the cause."""

import copy
from pathlib import Path

import pytest
import torch
from helpers import TOY, error, make_net, words
from test_jvp import Mixed, diffusers_dit, diffusers_unet
from torch import nn
from torch.jit._script import script  # which torch 2.16 no longer exports
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import scm


class Net(nn.Module):
    """Its last layer starts at zero, which hides all before it from a naive check."""

    def __init__(self, on_x=lambda x: x, on_t=lambda t: t, middle=nn.SiLU, zero=True):
        super().__init__()
        self.on_x, self.on_t, self.first, self.last = on_x, on_t, nn.Linear(5, 16), nn.Linear(16, 4)
        self.block = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), middle(), nn.Linear(16, 16))
        if zero:
            nn.init.zeros_(self.last.weight)

    def forward(self, x, t):
        h = self.first(torch.cat([self.on_x(x), self.on_t(t).reshape(-1, 1).to(x.dtype)], 1))
        return self.last(h + self.block(h))


class Whole(Net):
    def __init__(self):
        super().__init__(lambda x: x.repeat(1, 2), lambda t: (100 * t).long() / 100)
        self.last = nn.Linear(16, 2)


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def jvp(ctx, dx):
        return dx / 2


def point():
    return torch.randn(6, 4), torch.rand(6), torch.randn(6, 4), torch.ones(6)


def difference(net, x, t, dx, dt):
    wide, h = copy.deepcopy(net).double(), 1e-6
    return (wide(x.double() + h * dx, t.double() + h * dt) - wide(x.double() - h * dx, t.double() - h * dt)) / (2 * h)


@pytest.mark.parametrize(
    "axis, change, named",
    [
        ("t", lambda t: (1000 * t).long() / 1000, "`long`"),
        ("t", lambda t: (1000 * t).to(torch.int32) / 1000, "`to`"),
        ("t", lambda t: (50 * t).round() / 50, "`round`"),
        ("t", lambda t: t + (1000 * t).long() / 1000, "`long`"),
        ("t", lambda t: t.sin() + (5 * t).floor(), "`floor`"),
        ("t", lambda t: t + (20 * t).ceil() / 20, "`ceil`"),
        ("t", lambda t: t.detach(), "`detach`"),
        ("t", lambda t: t.data, "`data`"),
        ("t", lambda t: torch.tensor(t.tolist()), "`tolist`"),
        ("t", lambda t: t + t.detach().sin(), "`detach`"),
        ("t", Halved.apply, "own jvp"),
        ("x", lambda x: x.detach(), "`detach`"),
        ("x", lambda x: x * x.detach().std(1, keepdim=True), "`detach`"),
        ("x", Halved.apply, "own jvp"),
    ],
)
def test_a_lost_tangent_is_refused_by_name(axis, change, named):
    net = Net(**{f"on_{axis}": change})
    with pytest.raises(scm.UserError, match=f"Net has no true tangent along {axis}.*{named}"):
        scm.ConsistencyLoss(net)(torch.randn(6, 4))
    with pytest.raises(scm.UserError, match=f"along {axis}"):
        scm.jvp(net, *point())
    assert not net.last.weight.any()


def test_a_recipe_refuses_it_before_its_teacher_trains(refused):
    own = {key: value for key, value in TOY.items() if key != "net.width"} | {"net.name": "test_proof:Whole"}
    assert "along t" in refused("train", "toy", *words(own)) and not Path("runs").exists()


def test_an_output_with_no_tangent_at_all_is_not_taken_for_zero():
    with pytest.raises(scm.UserError, match="has no tangent"):
        scm.jvp(Net(torch.ones_like, torch.ones_like, zero=False), *point())


def interpolated(t):
    table, place = torch.linspace(0, 3, 40).sin(), 20 * t
    below = place.detach().long()
    return table[below].lerp(table[below + 1], place - below)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    "make",
    [
        lambda: Net(middle=nn.ReLU),
        lambda: Net(middle=lambda: nn.Dropout(0.5)),
        lambda: Net(middle=lambda: nn.BatchNorm1d(16)),
        lambda: Net(on_t=torch.ones_like),
        lambda: Net(on_t=lambda t: (1000 * t).sin() + t),
        lambda: Net(on_t=lambda t: (t.tan() / 2).log()),
        lambda: Net(on_t=lambda t: t.bfloat16()),
        lambda: Net(on_t=interpolated),
        lambda: Net(on_x=lambda x: (x - x.detach().amax(1, keepdim=True)).softmax(1)),
        lambda: Net().double(),
        lambda: Net().bfloat16(),
    ],
)
def test_a_sound_network_passes_and_is_left_as_it_was(make, seed):
    torch.manual_seed(seed)
    net = make()
    twin, given = copy.deepcopy(net), [x.to(net.last.weight.dtype) for x in point()]
    state = torch.get_rng_state()
    scm.jvp(net, *given)
    after = torch.get_rng_state()
    torch.set_rng_state(state)
    twin(*given[:2])
    assert torch.equal(after, torch.get_rng_state())
    torch.testing.assert_close(net.state_dict(), twin.state_dict())


@pytest.mark.parametrize("make", [lambda: (Mixed(), None), diffusers_unet, diffusers_dit])
def test_large_networks_pass_under_autocast(make):
    net, cond = make()
    with torch.autocast("cpu", torch.bfloat16):
        assert scm.ConsistencyLoss(net)(torch.randn(2, 3, 8, 8), cond).loss.isfinite()


@pytest.mark.cpu
@pytest.mark.parametrize("how", ["whole", "block", "wrapped block", "script", "objective"])
def test_a_compiled_network_gets_its_true_tangent(how):
    net, given = Net(zero=False), point()
    expected, module = difference(net, *given), net
    if how == "objective":
        x0, draws = torch.randn(6, 4), scm.runtime.randomness.Draws(0, 5, 6)
        plain = scm.ConsistencyLoss(net, warmup=0)(x0, draws=draws).size
        compiled = torch.compile(scm.ConsistencyLoss(copy.deepcopy(net), warmup=0), backend="aot_eager")
        assert error(compiled(x0, draws=draws).size, plain) < 1e-5
        return
    if how == "whole":
        module = torch.compile(net, backend="aot_eager")
    elif how == "block":
        net.block.compile(backend="aot_eager")
    else:
        net.block = script(net.block) if how == "script" else torch.compile(net.block, backend="aot_eager")
    for _ in range(4):  # a script is optimised only after some calls
        F, J = scm.jvp(module, *given)
        module(*given[:2])
        assert error(J, expected) < 1e-4
    F.sum().backward()
    assert net.first.weight.grad.any()


@pytest.mark.cpu
def test_a_script_that_has_been_optimised_is_refused():
    net, given = Net(zero=False), point()
    net.block = script(net.block.append(nn.Tanh()))  # equal modules would share their optimised graph
    for _ in range(4):
        net(*given[:2])
    with pytest.raises(scm.UserError, match="TorchScript"):
        scm.jvp(net, *given)


def test_our_own_network_under_compile():
    net, (x, dx), t = make_net(width=8, multipliers=[1], blocks=1), torch.randn(2, 2, 3, 8, 8), torch.rand(2)
    assert error(scm.jvp(torch.compile(net), x, t, dx, t)[1], scm.jvp(net, x, t, dx, t)[1]) == 0


def test_a_network_that_pins_flash_attention_and_has_a_mask():
    def attend(x, backend):
        heads = x.reshape(1, 1, -1, 4)
        with sdpa_kernel(backend):
            return functional.scaled_dot_product_attention(heads, heads, heads, torch.eye(len(x))).reshape(x.shape)

    net, given = Net(lambda x: attend(x, SDPBackend.FLASH_ATTENTION), zero=False), point()
    J = scm.jvp(net, *given)[1]
    net.on_x = lambda x: attend(x.float(), SDPBackend.MATH).to(x.dtype)
    x, t, dx, dt = given
    assert error(J, (net(x + 1e-2 * dx, t + 1e-2 * dt) - net(x - 1e-2 * dx, t - 1e-2 * dt)) / 2e-2) < 0.01


@pytest.mark.parametrize("theirs", [True, False])
def test_activation_checkpointing_changes_no_gradient(theirs):
    net = diffusers_unet()[0] if theirs else Net(middle=lambda: nn.Dropout(0.3), zero=False)
    x0, other = torch.randn(2, 3, 8, 8) if theirs else torch.randn(6, 4), copy.deepcopy(net)
    if theirs:
        other.enable_gradient_checkpointing()
    else:
        other.block.forward = lambda h: checkpoint(nn.Sequential.forward, other.block, h, use_reentrant=False)

    def gradient(net):
        torch.manual_seed(1)
        scm.ConsistencyLoss(net, warmup=0)(x0).loss.backward()
        return torch.cat([p.grad.flatten() for p in net.parameters()])

    assert error(gradient(other), gradient(net)) < 1e-4
