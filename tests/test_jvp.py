"""`scm.jvp` on modules that know nothing of pairs."""

from functools import partial

import pytest
import torch
from helpers import error, randomised
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import scm
from benchmarks.timing import peak_memory
from scm.tangent import difference, lean
from scm.tangent.attention import attention
from scm.tangent.forward_mode import on_pairs
from scm.tangent.jvp import call
from scm.tangent.pair import Pair


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.group, self.dropout = nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.Dropout(0.3)
        self.layer, self.rms, self.out = nn.LayerNorm(8), nn.RMSNorm(8), nn.Linear(8, 3)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, x, t):
        h = self.dropout(self.group(self.conv(x) + t[:, None, None, None].sin()).contiguous()).flatten(2).mT
        h = self.encoder(h + self.attention(h, h, self.layer(h), need_weights=False)[0])
        heads = self.rms(h)[:, None]
        for causal in (False, True):
            heads = heads + functional.scaled_dot_product_attention(heads, heads, heads, is_causal=causal)
        return self.out(heads[:, 0]).mT.reshape(x.shape)


def diffusers_unet():
    from diffusers import UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D", "AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D", "UpBlock2D"]}
    return UNet2DModel(
        8, block_out_channels=(8, 16), layers_per_block=1, norm_num_groups=4, dropout=0.1, **blocks
    ), None


def diffusers_dit():
    from diffusers import DiTTransformer2DModel

    return DiTTransformer2DModel(2, 8, 3, num_layers=2, sample_size=8, num_embeds_ada_norm=4), torch.tensor([1, 2])


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("make", [lambda: (Mixed(), None), diffusers_unet, diffusers_dit])
def test_any_module(make, training, monkeypatch):
    monkeypatch.setattr(lean, "FEWEST", 0)
    (net, cond), (x, dx), (t, dt) = make(), torch.randn(2, 2, 3, 8, 8), torch.rand(2, 2)
    randomised(net).train(training)

    def at(shift):
        torch.manual_seed(1)
        with sdpa_kernel(SDPBackend.MATH):
            return call(net, x + shift * dx, t + shift * dt, cond)

    torch.manual_seed(1)
    F, J = scm.jvp(net, x, t, dx, dt, cond)
    assert error(F, at(0)) < 1e-5 and not J.requires_grad
    assert error(J, (at(2e-3) - at(-2e-3)) / 4e-3) < 0.01
    ours, plain = (torch.autograd.grad(y.square().sum(), list(net.parameters())) for y in (F, at(0)))
    assert error(*(torch.cat([g.flatten() for g in grads]) for grads in (ours, plain))) < 1e-4
    if not training:
        with torch.autocast("cpu", torch.bfloat16):
            assert error(scm.jvp(net, x, t, dx, dt, cond)[1], J) < 0.1


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, g):
        return 2 * g


class Around(nn.Module):
    def __init__(self, operation, time=lambda t: t):
        super().__init__()
        self.operation, self.time, self.layer, self.dropout = operation, time, nn.Linear(3, 3), nn.Dropout(0.3)

    def forward(self, x, t):
        return self.operation(self.dropout(self.layer(x)) * self.time(t)[:, None].cos()).sin()


def distances(x):
    return torch.cdist(x, 5 * torch.eye(3, device=x.device), p=3)


WITHOUT_RULES = [
    (distances, lambda x: (x[:, None] - 5 * torch.eye(3)).abs().pow(3).sum(2) ** (1 / 3), "cdist"),
    (Opaque.apply, lambda x: 2 * x, "self.operation"),
]


@pytest.mark.cpu
@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("operation, equal, named", WITHOUT_RULES)
def test_a_difference_stands_in_for_a_missing_rule_and_is_announced_once(operation, equal, named, half, capsys):
    difference._announce.cache_clear()
    net, exact = Around(operation), Around(equal)
    exact.load_state_dict(net.state_dict())
    at = torch.randn(16, 3), torch.rand(16), torch.randn(16, 3), torch.rand(16)
    for _ in range(2):
        torch.manual_seed(1)
        with torch.autocast("cpu", torch.bfloat16, enabled=half):
            F, J = scm.jvp(net, *at)
    torch.manual_seed(1)
    value, tangent = torch.func.jvp(exact, at[:2], at[2:])
    assert error(J, tangent) < 2e-3 and not J.requires_grad
    ours, plain = (torch.autograd.grad(y.square().sum(), x.layer.weight)[0] for y, x in ((F, net), (value, exact)))
    assert max(error(F, value), error(ours, plain)) < (0.05 if half else 1e-5)
    said = " ".join(capsys.readouterr().err.split())
    assert named in said and said.count("central difference") == 1


@pytest.mark.parametrize(
    "net, message",
    [
        (lambda: Around(Opaque.apply).bfloat16(), "self.operation.* only if the weights and inputs are in fp32"),
        (lambda: Around(Opaque.apply, time=lambda t: t + (t > 0.7) / 10), "moves in steps"),
        (lambda: Around(Opaque.apply, time=lambda t: t + (20 * t).round() / 20), "no true tangent along t"),
        (lambda: Around(lambda x: Opaque.apply(x).bfloat16().float()), "no true tangent"),
    ],
)
def test_a_difference_that_would_be_wrong_is_refused(net, message):
    net = net()
    x, t = torch.randn(16, 3).to(net.layer.weight), torch.rand(16).to(net.layer.weight)
    with pytest.raises(scm.UserError, match=message):
        scm.jvp(net, x, t, x, t)


def test_attention_in_blocks_never_holds_all_scores():
    values, tangents = torch.randn(2, 3, 1, 1, 4100, 8)
    with torch.profiler.profile(profile_memory=True) as profile:
        found = attention(*map(Pair, values, tangents))
    assert max(event.cpu_memory_usage for event in profile.events()) < 4100**2 * 4 / 3
    plain = torch.func.jvp(lambda q, k, v: (q @ k.mT / 8**0.5).softmax(-1) @ v, tuple(values), tuple(tangents))
    assert error(found.value, plain[0]) < 1e-5 and error(found.tangent, plain[1]) < 1e-5


MASKS = {
    "causal": lambda queries, keys: {"is_causal": True},
    "padding": lambda queries, keys: {"attn_mask": torch.arange(keys) >= torch.tensor([3, 40]).view(2, 1, 1, 1)},
    "bias": lambda queries, keys: {"attn_mask": torch.randn(2, queries, keys)},
    "blind queries": lambda queries, keys: {"attn_mask": torch.arange(queries)[:, None] % 3 > 0},
    "grouped": lambda queries, keys: {"enable_gqa": True},
}


def attending(name, queries, keys, heads=2):
    """A function of q, k and v, and pairs for it."""
    shapes = (heads, queries), *[(heads // 2 if name == "grouped" else heads, keys)] * 2
    pairs = [Pair(torch.randn(2, *shape, 8, requires_grad=True), torch.randn(2, *shape, 8)) for shape in shapes]
    return partial(functional.scaled_dot_product_attention, **MASKS[name](queries, keys)), pairs


@pytest.mark.parametrize("queries, keys", [(50, 12), (50, 70), (1100, 1000)])
@pytest.mark.parametrize("name", MASKS)
def test_masked_attention_is_pytorchs(name, queries, keys):
    attend, pairs = attending(name, queries, keys, heads=4 if name == "grouped" else 2)
    values, tangents = tuple(x.value for x in pairs), tuple(x.tangent for x in pairs)
    found = on_pairs(attend, pairs, name)
    with sdpa_kernel(SDPBackend.MATH):
        value, tangent = torch.func.jvp(attend, values, tangents)
    assert error(found.value, value) < 1e-5 and error(found.tangent, tangent) < 1e-5
    ours, plain = (torch.autograd.grad(y.square().sum(), values) for y in (found.value, value))
    assert max(map(error, ours, plain)) < 1e-4


def test_attention_takes_any_layout_and_any_number_of_samples_a_block():
    pairs = [Pair(x.requires_grad_(), dx) for x, dx in torch.randn(3, 2, 7, 2, 8, 500).mT]
    values, tangents = zip(*[(x.value, x.tangent) for x in pairs])
    found = attention(*pairs, scale=0.2)
    value, tangent = torch.func.jvp(lambda q, k, v: (0.2 * q @ k.mT).softmax(-1) @ v, values, tangents)
    ours, plain = (torch.autograd.grad(y.square().sum(), values) for y in (found.value, value))
    assert max(map(error, (found.value, found.tangent, *ours), (value, tangent, *plain))) < 1e-5


@pytest.mark.cpu
@pytest.mark.parametrize("name", ["causal", "padding", "grouped"])
def test_masked_attention_never_holds_all_scores(name):
    attend, pairs = attending(name, 4000, 4000)
    assert peak_memory(lambda: on_pairs(attend, pairs, name).value.sum().backward()) < 2 * 2 * 4000**2 * 4 / 3


def test_a_bias_that_is_learned_or_moves_keeps_its_gradient_and_tangent():
    _, pairs = attending("bias", 5, 6)
    bias = Pair(torch.randn(5, 6, requires_grad=True), torch.randn(5, 6))
    for given in bias, Pair(bias.value), Pair(bias.value.detach(), bias.tangent):
        found = on_pairs(functional.scaled_dot_product_attention, [*pairs, given], "attention")
        values, tangents = zip(*[(x.value, x.dense()) for x in (*pairs, given)])
        value, tangent = torch.func.jvp(lambda q, k, v, b: (q @ k.mT / 8**0.5 + b).softmax(-1) @ v, values, tangents)
        assert error(found.tangent, tangent) < 1e-5
        if given.value.requires_grad:
            assert error(*(torch.autograd.grad(y.square().sum(), bias.value)[0] for y in (found.value, value))) < 1e-5
