"""The Triton kernels against plain PyTorch. `test_kernels.py` runs this on a GPU, or in Triton's interpreter."""

import sys
from functools import partial
from unittest import mock

import torch
from helpers import error, make_net
from torch.nn import functional

import scm
from scm.data import synthetic
from scm.models.convert import convert
from scm.runtime.hardware import Card, arithmetic, autocast
from scm.tangent import blocks, choice, compiling, dropout, fused_attention, fused_norm, kernels, probing, trial
from scm.tangent.fused_norm import Tiling
from scm.tangent.merge import Merge
from scm.tangent.pair import Pair

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HALVES = [torch.float16]  # the interpreter has no bf16, nor has a T4
if DEVICE.type == "cuda" and torch.cuda.get_device_capability() >= (8, 0):
    HALVES.append(torch.bfloat16)


def compare(fast, plain, values, bound):
    """Both give a list of outputs."""
    values = [x.to(DEVICE).requires_grad_() for x in values]
    wide = [x.detach().double().requires_grad_() for x in values]
    tangents = [torch.randn_like(x) for x in values]
    outputs = fast(*map(Pair, values, tangents))
    expected, slopes = torch.func.jvp(plain, tuple(wide), tuple(dx.double() for dx in tangents))
    pulls = [torch.randn_like(y.value) for y in outputs]
    found = [*(y.value for y in outputs), *(y.tangent for y in outputs), fast(*map(Pair, values))[0].value]
    found += torch.autograd.grad([y.value for y in outputs], values, pulls)
    wanted = [*expected, *slopes, expected[0], *torch.autograd.grad(expected, wide, [x.double() for x in pulls])]
    errors = [error(a, b) for a, b in zip(found, wanted, strict=True)]
    assert max(errors) < bound and not any(y.tangent.requires_grad for y in outputs), errors


def check_norm(tiling, channels, groups, side, silu, rate, dtype, centre=0):
    drop = dropout.draw(2, rate, DEVICE) if rate else None

    def fast(x, shift, scale, bias):
        return fused_norm.launch(list(tiling), Merge(x, shift=shift), scale, bias, drop, groups, silu, 1e-6, 0)

    def plain(x, shift, scale, bias):
        u = x + shift[..., None, None]
        h = (functional.group_norm(u, groups, eps=1e-6) if groups else u) * scale[..., None, None] + bias[:, None, None]
        return [(functional.silu(h) if silu else h) * (drop.factors(x) if drop else 1)]

    x = (centre + torch.randn(2, channels, side, side)).to(dtype)
    values = [x, torch.randn(2, channels), torch.randn(2, channels), torch.randn(channels)]
    compare(fast, plain, values, 1e-4 if dtype == torch.float32 else 0.01)


def check_merge(tiling, own, other, groups, dtype, upsampled):
    """Images of 6 x 10 pixels. A group may straddle the seam of the concatenation."""

    def fast(x, branch, skip, shift, scale, bias):
        merge = Merge(x, branch, shift, 0.7, skip)
        return fused_norm.launch(list(tiling), merge, scale, bias, None, groups, True, 1e-6, 2)

    def plain(x, branch, skip, shift, scale, bias):
        x = functional.interpolate(x, (6, 10))
        merged = torch.cat([(x + branch + shift[:, None, None]) * 0.7, skip], dim=1)
        h = functional.group_norm(merged, groups, eps=1e-6) * scale[:, None, None] + bias[:, None, None]
        return [functional.silu(h), merged, merged + 0]

    x = torch.randn(2, own, 3, 5) if upsampled else torch.randn(2, own, 6, 10)
    images = [image.to(dtype) for image in (x, torch.randn(2, own, 6, 10), torch.randn(2, other, 6, 10))]
    values = [*images, torch.randn(own), *torch.randn(2, own + other)]
    compare(fast, plain, values, 1e-4 if dtype == torch.float32 else 0.01)


def norms():
    for tiling in Tiling(64, 64, 1, 4), Tiling(32, 16, 1, 4), Tiling(64, 8, 3, 4), Tiling(64, 32, 2, 4):
        check_norm(tiling, 128, 32, 7, True, 0.3, torch.float32, centre=100)
        check_norm(tiling, 70, 0, 6, True, 0.3, torch.float32)
    check_norm(Tiling(16, 64, 1, 1), 32, 4, 8, True, 0.1, torch.float32)  # full tiles
    check_norm(Tiling(16, 16, 2, 1), 32, 4, 8, True, 0.1, torch.float32)
    for groups in 4, 0:  # and the last part has fewer of them than the others
        check_norm(Tiling(16, 8, 3, 1), 32, groups, 8, True, 0.1, torch.float32)
    check_norm(Tiling(48, 16, 1, 4), 72, 6, 3, False, 0, torch.float32)
    for tiling in Tiling(12, 64, 1, 2), Tiling(24, 16, 1, 4), Tiling(24, 8, 3, 4):
        check_merge(tiling, 32, 16, 4, torch.float32, upsampled=tiling.parts == 1)
    for half in HALVES:
        check_norm(Tiling(48, 16, 1, 4), 96, 2, 4, True, 0.3, half)
        check_merge(Tiling(24, 16, 1, 4), 32, 16, 4, half, upsampled=False)


def list_attention_tilings(x, causal=False):
    """Those of this GPU, and those without descriptors. The interpreter takes Hopper's too."""
    card = choice.card_of(DEVICE)
    capabilities = (89, 90) if DEVICE.type == "cpu" else {card.capability, min(card.capability, 89)}
    cards = [card._replace(capability=capability) for capability in capabilities]
    return [tiling for card in cards for tiling in fused_attention.list_tilings(card, [Pair(x)], 1.0, None, causal)]


def attentions():
    def plain(q, k, v):
        return [(q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v]

    for half in HALVES:
        for queries, keys, width in (
            (70, 131, 24),
            (5, 3, 8),
            (33, 20, 12),
            (40, 40, 256),
            (128, 128, 64),
            (130, 64, 72),
        ):
            values = [torch.randn(2, 2, length, width).to(half) for length in (queries, keys, keys)]
            for tiling in list_attention_tilings(values[0]):
                launch = partial(fused_attention.launch, list(tiling), scale=width**-0.5, bias=None, causal=False)
                compare(lambda *parts, launch=launch: launch(list(parts)), plain, values, 0.02)
                if queries == keys:
                    packed = [torch.randn(2, keys, 3, 2, width).to(half)]
                    compare(
                        lambda x, launch=launch: launch([x]),
                        lambda x: plain(*x.transpose(1, 3).unbind(2)),
                        packed,
                        0.02,
                    )


def masks():
    """The padding hides the whole first block of keys, and `blinding` hides every key from some queries."""
    half = HALVES[-1]
    for queries, keys in (70, 45), (35, 80), (200, 192):
        padding = torch.where(torch.arange(keys) >= torch.tensor([[33], [2]]), 0, -torch.inf)[:, None, None]
        blinding = torch.randn(1, 2, queries, keys).index_fill(2, torch.tensor([0, 34]), -torch.inf)
        later = torch.full((queries, keys), -torch.inf).triu(1)
        values = [torch.randn(2, 2, length, 16).to(half) for length in (queries, keys, keys)]
        for bias in padding, blinding, later:
            bias, causal = bias.to(DEVICE, half), bias is later

            def plain(q, k, v, bias=bias):
                weights = (q @ k.mT / 4).exp() * bias.double().exp()
                return [weights @ v / weights.sum(-1, keepdim=True).clamp(min=1e-30)]

            for tiling in list_attention_tilings(values[0], causal=True):
                mask = {"bias": None if causal else bias, "causal": causal}
                launch = partial(fused_attention.launch, list(tiling), scale=1 / 4, **mask)
                compare(lambda *parts, launch=launch: launch(list(parts)), plain, values, 0.02)


def check_offset_keys():
    """Trained keys share a large offset, so dy is a small difference of g and mu y, where y is rounded."""
    half = HALVES[-1]
    q, k, v, dq, dk, dv = torch.randn(6, 2, 2, 256, 64, device=DEVICE)
    inputs = [x.to(half) for x in (2 * q, k + 4, v + 1, dq, dk + 4, dv)]
    exact = [x.double() for x in inputs]
    _, expected = torch.func.jvp(lambda q, k, v: (q @ k.mT / 8).softmax(-1) @ v, tuple(exact[:3]), tuple(exact[3:]))
    parts = list(map(Pair, inputs[:3], inputs[3:]))
    for tiling in list_attention_tilings(q):
        (actual,) = fused_attention.launch(list(tiling), parts, 1 / 8, None, False)
        assert error(actual.tangent, expected) < trial.TOLERANCE[half]


def networks():
    """Through real trials, which the kernels are made to win, and then through the compiler's tracing."""

    def results(net, x):
        torch.manual_seed(1)
        with autocast("fp16", DEVICE):
            F, J = scm.jvp(net, x, x.new_full((2,), 0.7), torch.randn_like(x), x.new_ones(2))
        gradients = torch.autograd.grad(F, list(net.parameters()), torch.randn_like(F))
        return F, J, torch.cat([gradient.flatten() for gradient in gradients])

    traced = partial(torch.compile, backend="aot_eager" if DEVICE.type == "cpu" else "inductor", fullgraph=True)
    torch._dynamo.config.recompile_limit = 64
    for name, multipliers in ("unet", [1, 1]), ("edm2", [1]):
        settings = {"width": 8, "multipliers": multipliers, "blocks": 1, "head_width": 8, "dropout": 0.1}
        net, x = make_net(name=name, **settings).to(DEVICE), torch.randn(2, 3, 4, 4, device=DEVICE)
        with kernels.allowed(False):
            plain = results(net, x)
        with mock.patch.object(trial, "_time_reference", lambda *_: None):
            assert max(map(error, results(net, x), plain)) < 0.02
            with mock.patch.object(compiling, "compiled_version", partial(traced, dynamic=False)), blocks.compiled(net):
                assert max(map(error, results(net, x), plain)) < 0.02
    assert {verdict.kernel for verdict in choice.verdicts.values()} == {"norm", "attention"}
    assert all(verdict.tiling and not verdict.faults for verdict in choice.verdicts.values()), choice.verdicts
    assert compiling.faults and not any(compiling.faults.values()), compiling.faults


def trained():
    """google/ddpm-cifar10-32 has the large activations and sharp attention that random weights lack."""
    net = convert(scm.load("google/ddpm-cifar10-32", "cpu"))[0].net.to(DEVICE)
    t = torch.tensor([0.15, 1.2], device=DEVICE)
    x0 = torch.from_numpy(synthetic.shapes(2, 32, 0)[0] / 127.5 - 1).float().to(DEVICE)
    z, pull = torch.randn(2, *x0.shape, device=DEVICE)
    x, dx = scm.trigflow.diffuse(x0 / 0.5, z, t)

    def results(precision, with_kernels):
        with arithmetic(precision, DEVICE), kernels.allowed(with_kernels):
            F, J = scm.jvp(net, x, t, dx, torch.ones_like(t))
            gradients = torch.autograd.grad(F, list(net.parameters()), pull / 16)
        return F, J, torch.cat([gradient.flatten() for gradient in gradients])

    def first_tiling(name, candidates, twin, args):
        """The interpreter is slow, so there only the innermost level gets the kernels."""
        small = DEVICE.type == "cuda" or probing.tensors(args)[0][0].numel() <= 16 * 768
        return trial.Verdict(name, "", list(next(iter(candidates))) if small else None)

    exact = results("fp32", False)
    cases = [("fp16", False), ("fp16", True), ("bf16", False)]
    for precision, with_kernels in [*cases, ("bf16", True)] if torch.bfloat16 in HALVES else cases:
        with mock.patch.object(trial, "judge", first_tiling):
            errors = list(map(error, results(precision, with_kernels), exact))
        print(precision, "kernels" if with_kernels else "twins", errors)
        assert max(errors) < {"fp16": 0.01, "bf16": 0.06}[precision]


if __name__ == "__main__":
    torch.manual_seed(0)
    if DEVICE.type == "cpu":
        choice.card_of = lambda _: Card("interpreter", 89, 1)
    globals()[sys.argv[1]]()
