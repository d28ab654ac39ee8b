import copy
from functools import partial

import pytest
import torch
from helpers import error, make_net, randomised
from torch.nn.attention import SDPBackend, sdpa_kernel

import scm
from benchmarks.baseline import Baseline
from scm.conditions.own import declared
from scm.nets import net_settings
from scm.nets.embedding import Signature
from scm.nets.unet import ResBlock
from scm.tangent import blocks, compiling, dropout
from scm.tangent.norm import activate
from scm.tangent.pair import Pair, pnorm

SMALL = {"width": 16, "multipliers": [1, 2], "blocks": 1, "attention": [4], "head_width": 8}
VARIANTS = [
    {},
    {"conditioning": "adagn"},
    {"conditioning": "add"},
    {"c_noise": "edm"},
    {"embedding": "fourier", "fourier_scale": 1.0},
    {"patch": 2},
    {"checkpointing": True},
]


def inputs(dtype=torch.float32, shape=(3, 8, 8)):
    x, dx = torch.randn(2, 3, *shape, dtype=dtype)
    return x, torch.tensor([0.2, 0.8, 1.4], dtype=dtype), dx, torch.randn(3, dtype=dtype)


def seeded(work):
    torch.manual_seed(5)
    return work()


def gradients(net, F):
    names, parameters = zip(*sorted(net.named_parameters()))
    pull = torch.randn(F.shape, generator=torch.Generator().manual_seed(0))
    return dict(zip(names, torch.autograd.grad(F, parameters, pull)))


def flat(named):
    return torch.cat([gradient.flatten() for gradient in named.values()])


@pytest.mark.parametrize(
    "settings",
    [SMALL | {"name": name, "dropout": 0.2} | variant for name in ("unet", "edm2") for variant in VARIANTS]
    + [SMALL | {"layout": "ddpm", "damping": 0.1}, {"name": "mlp"}],
    ids=str,
)
def test_the_tangent_matches_finite_differences(settings):
    net, (x, t, dx, dt), h = make_net(classes=3, guided=True, **settings).double(), inputs(torch.float64), 1e-6
    cond = {"labels": torch.arange(3), "guidance": torch.rand(3, dtype=torch.float64)}
    F, J = seeded(lambda: scm.jvp(net, x, t, dx, dt, cond))
    ahead, behind = (seeded(lambda s=s: net(x + s * dx, t + s * dt, cond)) for s in (h, -h))
    assert F.requires_grad and not J.requires_grad
    assert error(J, (ahead - behind) / (2 * h)) < 1e-6


@pytest.mark.parametrize("name", ["unet", "edm2"])
def test_value_tangent_and_gradients_match_plain_pytorch_with_dropout_on(name, monkeypatch):
    settings = SMALL | {"name": name, "dropout": 0.3}
    net, plain, (x, t, dx, dt) = make_net(**settings), Baseline(net_settings(settings), (3, 8, 8)), inputs()
    assert not plain.load_state_dict(net.state_dict(), strict=False).missing_keys
    drawn, masks = [], []
    monkeypatch.setattr(scm.nets.levels, "draw", lambda *args: drawn.append(dropout.draw(*args)) or drawn[-1])
    F, J = scm.jvp(net, x, t, dx, dt)

    def dropped(h, drop):
        masks.append(drop.factors(torch.empty(h.shape)) > 0)
        return h * masks[-1] / 0.7

    for block, drop in zip([*plain.encoder, *plain.middle, *plain.decoder], drawn, strict=True):
        block.dropout.forward = partial(dropped, drop=drop)
    with sdpa_kernel(SDPBackend.MATH):
        expected_F, expected_J = torch.func.jvp(plain, (x, t), (dx, dt))
    assert torch.cat([mask.flatten() for mask in masks]).float().mean() == pytest.approx(0.7, abs=0.02)
    assert error(F, expected_F) < 1e-5 and error(J, expected_J) < 1e-4
    ours, theirs = gradients(net, F), gradients(plain, plain(x, t))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5 * float(flat(theirs).abs().max()))


@pytest.mark.parametrize("name", ["unet", "edm2"])
def test_checkpointing_keeps_the_gradients(name):
    found = []
    for on in (False, True):
        net = seeded(lambda on=on: make_net(**SMALL, name=name, dropout=0.2, checkpointing=on))
        found.append(flat(gradients(net, scm.jvp(net, *inputs())[0])))
    assert error(*found) < 1e-6


@pytest.mark.parametrize("dtype, bound", [(torch.bfloat16, 0.06), (torch.float16, 0.01)])
@pytest.mark.parametrize("name", ["unet", "edm2"])
def test_half_precision_stays_close(name, dtype, bound):
    net, point = make_net(**SMALL, name=name), inputs()
    F, J = scm.jvp(net, *point)
    with torch.autocast("cpu", dtype):
        half_F, half_J = scm.jvp(net, *point)
    assert 1e-5 < error(half_F, F) < bound and error(half_J, J) < bound
    assert error(flat(gradients(net, half_F)), flat(gradients(net, F))) < bound


@pytest.fixture
def compiler(monkeypatch):
    """Sets what stands in for `torch.compile`."""
    monkeypatch.setattr(compiling, "faults", {})
    return lambda compile: monkeypatch.setattr(compiling, "compiled_version", compile)


def assert_compiled_agrees(net):
    point = inputs()
    F, J = seeded(lambda: scm.jvp(net, *point))
    with blocks.compiled(net):
        traced_F, traced_J = seeded(lambda: scm.jvp(net, *point))
    assert compiling.faults and not any(compiling.faults.values())
    assert error(traced_J, J) < 1e-5 and not traced_J.requires_grad
    assert error(flat(gradients(net, traced_F)), flat(gradients(net, F))) < 1e-5


@pytest.mark.parametrize("name", ["unet", "edm2"])
@pytest.mark.cpu
def test_each_block_is_traced_whole(name, compiler):
    compiler(partial(torch.compile, backend="aot_eager", fullgraph=True, dynamic=False))
    with torch._dynamo.config.patch(recompile_limit=64):
        assert_compiled_agrees(make_net(**SMALL | {"multipliers": [1]}, name=name, dropout=0.1))


def test_a_copy_of_a_compiled_network_runs_its_own_blocks(compiler):
    compiler(partial(torch.compile, backend="eager", dynamic=False))
    net, x, t = make_net(**SMALL | {"multipliers": [1]}).eval(), torch.randn(2, 3, 8, 8), torch.rand(2)
    with torch.no_grad(), torch._dynamo.config.patch(recompile_limit=64):
        with blocks.compiled(net):
            net(x, t)
            twin = copy.deepcopy(net)
            twin.middle[1].conv1.weight.mul_(3)
            found = twin(x, t)
        assert error(found, twin(x, t)) < 1e-5 < error(found, net(x, t))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["unet", "edm2"])
def test_compiled_blocks_agree(name, compiler):
    assert_compiled_agrees(make_net(**SMALL | {"multipliers": [1]}, name=name, dropout=0.1))


@pytest.mark.parametrize("fault, message", [("tangent", "off by"), ("gradient", "off by"), ("error", "no compiler")])
def test_a_wrong_compiled_block_costs_that_block_alone(compiler, capsys, fault, message):
    """The fault lies behind a layer that starts at zero, in the one block with attention."""
    net, point, used = net_settings(SMALL | {"attention": []}).build(Signature((3, 8, 8))), inputs(), set()
    before = copy.deepcopy(net.state_dict())

    def compiled(block, *args):
        used.add(block)
        merge, skip = ResBlock.forward(block, *args)
        if block.attention:
            assert fault != "error", "no compiler"
            value, tangent = merge.branch.value, merge.branch.tangent
            merge.branch = Pair(value, 2 * tangent) if fault == "tangent" else Pair(2 * value - value.detach(), tangent)
        return merge, skip

    compiler(lambda body: compiled)
    with blocks.compiled(net):
        scm.jvp(net, *point)
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    (problem,) = filter(None, compiling.faults.values())
    assert message in problem and capsys.readouterr().err.count("failed its check") == 1

    used.clear()
    _, expected = scm.jvp(randomised(net), *point)
    with blocks.compiled(net):
        assert torch.equal(scm.jvp(net, *point)[1], expected)
    assert used == {*net.encoder, net.middle[1], *net.decoder}


def test_dropout_is_independent_between_pixels_channels_and_samples():
    kept = (dropout.draw(64, 0.3, torch.device("cpu")).factors(torch.empty(64, 64, 16, 16)) > 0).flatten(2).double()
    centred, noise = (kept - 0.7) / (0.7 * 0.3) ** 0.5, kept.numel() ** -0.5
    assert abs(centred.mean()) < 4 * noise
    for dim in range(3):
        assert all(abs((centred * centred.roll(shift, dim)).mean()) < 4 * noise for shift in (1, 2, 3, 16))
    rectangles = centred * centred.roll(1, 1) * centred.roll(1, 2) * centred.roll((1, 1), (1, 2))
    assert abs(rectangles.mean()) < 5 * noise
    assert [float(centred.mean(dim).var() * kept.shape[dim]) for dim in range(3)] == pytest.approx([1] * 3, abs=0.08)


def test_fp16_keeps_small_gradients_of_large_activations():
    """As a trained network has them. The factors of the norm's backward pass are then below fp16's range."""
    x, dx, pull = torch.randn(3, 4, 32, 8, 8).half().float()
    found = []
    for dtype in (torch.float16, torch.float32):
        large, ones = (512 * x).to(dtype).requires_grad_(), Pair(torch.ones(32))
        y = activate(Pair(large, dx.to(dtype)), ones, ones, groups=8)
        z = pnorm(Pair(large, dx.to(dtype)))
        pulled = [torch.autograd.grad(out.value, large, (pull + x).to(dtype) / 4)[0] for out in (y, z)]
        found.append([y.tangent, z.tangent, *pulled])
    assert max(map(error, *found)) < 0.002


def millions(signature, **settings):
    with torch.device("meta"):
        return sum(p.numel() for p in net_settings(settings).build(signature).parameters()) / 1e6


def test_parameter_counts_are_the_published_ones():
    assert millions(Signature((3, 32, 32)), conditioning="add") == pytest.approx(55.7, abs=0.1)
    assert millions(Signature((3, 32, 32))) == pytest.approx(60.1, abs=0.1)
    latents = Signature((4, 64, 64), declared(1000, None))
    for width, published in {192: 280, 256: 498, 320: 778, 384: 1119, 448: 1523}.items():
        single = millions(latents, name="edm2", width=width, conditioning="adagn")
        assert single == pytest.approx(published, abs=0.6)
        assert millions(latents, name="edm2", width=width) / single == pytest.approx(1.049, abs=0.001)
