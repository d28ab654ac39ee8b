"""Our networks as ordinary modules, and what is applied from outside to anyone's blocks."""

import copy
from functools import partial

import diffusers
import peft
import pytest
import torch
from helpers import TINY, error, flat, last_checkpoint, make_net, randomised, words
from torch import nn
from torch.nn import functional

import scm
from benchmarks.timing import peak_memory
from scm.tangent import blocks, compiling, lean
from scm.tangent.jvp import call

SMALL = {"width": 16, "multipliers": [1, 2], "blocks": 1, "attention": [4], "head_width": 8, "dropout": 0.2}
NETS = {
    "unet": SMALL,
    "adagn": SMALL | {"conditioning": "adagn"},
    "ddpm": SMALL | {"layout": "ddpm", "conditioning": "add"},
    "edm2": SMALL | {"name": "edm2"},
    "mlp": {"name": "mlp", "width": 16},
}
LABELS = torch.tensor([0, 2])


def point(dtype=torch.float32):
    x, dx = torch.randn(2, 2, 3, 8, 8, dtype=dtype)
    return x, torch.tensor([0.3, 1.2], dtype=dtype), dx, torch.randn(2, dtype=dtype)


def results(net, at, cond=None):
    """F, J and the gradient, from the same dropout masks each time."""
    torch.manual_seed(1)
    F, J = scm.jvp(net, *at, cond)
    trained = [p for p in net.parameters() if p.requires_grad]
    return F, J, flat(torch.autograd.grad(F.square().sum(), trained, materialize_grads=True))


def assert_true_tangent(net, cond=None):
    x, t, dx, dt = at = point(torch.float64)

    def F(shift):
        torch.manual_seed(1)
        return call(net, x + shift * dx, t + shift * dt, cond)

    value, J, _ = results(net, at, cond)
    assert error(value, F(0)) < 1e-10 and error(J, (F(1e-6) - F(-1e-6)) / 2e-6) < 1e-6


def layers(net):
    return [layer for layer in net.modules() if not list(layer.children())]


@pytest.mark.parametrize("name", NETS)
def test_every_layers_hooks_fire_on_tensors_and_change_nothing(name):
    net, at = make_net(classes=3, guided=True, **NETS[name]), point()
    cond = {"labels": LABELS, "guidance": torch.rand(2)}
    expected = results(net, at, cond)
    seen = {layer: [] for layer in [net, *layers(net)]}
    for layer, outputs in seen.items():
        layer.register_forward_hook(lambda _, args, output, outputs=outputs: outputs.append(output))
    assert max(map(error, results(net, at, cond), expected)) < 1e-4
    net(*at[:2], cond)
    assert all(len(outputs) == 2 and isinstance(outputs[0], torch.Tensor) for outputs in seen.values())
    with torch.autocast("cpu", torch.bfloat16):
        assert max(map(error, results(net, at, cond), expected)) < 0.1


@pytest.mark.parametrize("name", NETS)
def test_the_tangent_follows_a_hook_that_changes_an_output(name):
    net, at = make_net(**NETS[name]).double(), point(torch.float64)
    before = results(net, at)
    for layer in layers(net):
        layer.register_forward_hook(lambda _, args, y: y + 0.1 * y.sin())
    assert error(results(net, at)[0], before[0]) > 0.01
    assert_true_tangent(net)


@pytest.mark.parametrize(
    "place, size, padding", [("head", 3, 2), ("head", 1, 1), ("head", (3, 1), (1, 0)), ("upsampling", 5, 2)]
)
def test_a_swapped_convolution_is_obeyed(place, size, padding):
    """A hook makes the layer itself be called."""
    net, at = make_net(**SMALL), point()
    owner, name = (net, "head") if place == "head" else (net.decoder[2], "conv0")
    assert place == "head" or owner.resample == "up"
    old = getattr(owner, name)
    setattr(owner, name, layer := nn.Conv2d(old.in_channels, old.out_channels, size, padding=padding))
    found = results(net, at)
    layer.register_forward_hook(lambda *_: None)
    assert max(map(error, found, results(net, at))) < 1e-4


def test_a_hook_that_loses_the_tangent_is_refused():
    net = make_net(**SMALL)
    net.middle[0].conv0.register_forward_hook(lambda _, args, y: y.detach())
    with pytest.raises(scm.UserError, match="detached"):
        scm.jvp(net, *point())


def with_lora(net, **options):
    names = [name for name, layer in net.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d | nn.Embedding)]
    return peft.get_peft_model(net, peft.LoraConfig(r=2, target_modules=names, **options))


@pytest.mark.parametrize("name", NETS)
def test_a_lora_takes_effect(name):
    net, (x, t, _, _) = make_net(classes=3, **NETS[name]).double().eval(), point(torch.float64)
    before = net(x, t, LABELS)
    adapted = with_lora(net).double().eval()
    assert error(adapted(x, t, LABELS), before) < 1e-10
    randomised(adapted)
    after = adapted(x, t, LABELS)
    assert error(after, before) > 1e-3
    assert_true_tangent(adapted, LABELS)
    scm.ConsistencyLoss(net)(x, LABELS).loss.backward()
    assert all(("lora_" in name) == (p.grad is not None and p.grad.any()) for name, p in net.named_parameters())
    if name != "edm2":  # which would normalise the merged weights
        assert error(adapted.merge_and_unload()(x, t, LABELS), after) < 1e-6


def test_recomputing_keeps_a_loras_dropout():
    net, at = randomised(with_lora(make_net(**SMALL), lora_dropout=0.3)), point()
    assert max(map(error, results(scm.blockwise(copy.deepcopy(net), recompute=True), at), results(net, at))) < 1e-5


class Around(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.before, self.inner = nn.Conv2d(3, 3, 1), inner

    def forward(self, x, t):
        return self.inner(self.before(x).tanh(), t.sin()) * t[:, None, None, None]


@pytest.mark.parametrize("settings", [*NETS.values(), SMALL | {"checkpointing": True}], ids=str)
def test_our_network_works_inside_a_users(settings):
    net = Around(make_net(**settings)).double()
    assert_true_tangent(net)
    at = point(torch.float64)
    gradient = results(net, at)[2]
    torch.manual_seed(1)
    assert error(gradient, flat(torch.autograd.grad(net(*at[:2]).square().sum(), list(net.parameters())))) < 1e-8


@pytest.mark.parametrize("name", ["unet", "ddpm", "edm2", "mlp"])
def test_a_second_time_has_its_tangent_and_leaves_the_velocity_alone(name):
    net, (x, t, dx, _) = make_net(second_time=True, **NETS[name]).double().eval(), point(torch.float64)
    both, direction = torch.stack([t, t / 3], dim=1), torch.randn(2, 2, dtype=torch.float64)
    ahead, behind = (net(x + s * dx, both + s * direction) for s in (1e-6, -1e-6))
    assert error(scm.jvp(net, x, both, dx, direction)[1], (ahead - behind) / 2e-6) < 1e-6
    plain = make_net(**NETS[name]).double().eval()
    plain.load_state_dict(net.state_dict(), strict=False)
    assert error(net(x, torch.stack([t, 0 * t], dim=1)), plain(x, t)) < 1e-12 < error(net(x, both), plain(x, t))
    with pytest.raises(scm.UserError, match="one time"):
        plain(x, both)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.time = nn.LayerNorm(12), nn.Linear(12, 36), nn.Linear(1, 12)
        self.dropout = nn.Dropout(0.2)

    def forward(self, h, *, t, scale):
        q, k, v = self.qkv(self.norm(h) + self.time(t[:, None, None]))[:, None].chunk(3, dim=-1)
        return {"h": h + scale * self.dropout(functional.scaled_dot_product_attention(q, k, v)[:, 0]), "more": None}


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x, t):
        h = x.reshape(len(x), -1, 12)
        for block in self.blocks:
            h = block(h, t=t, scale=0.5)["h"]
        return h.reshape(x.shape)


def unet(**more):
    kinds = {"down_block_types": ["DownBlock2D", "AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D", "UpBlock2D"]}
    small = {"sample_size": 8, "block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
    return diffusers.UNet2DModel(**kinds | small | more)


def dit(**more):
    small = {"num_attention_heads": 2, "attention_head_dim": 8, "in_channels": 3, "num_layers": 2, "sample_size": 8}
    return randomised(diffusers.DiTTransformer2DModel(**small | more, num_embeds_ada_norm=4))


def test_the_blocks_of_networks_that_list_none():
    assert {type(block).__name__ for block in blocks.blocks_of(dit())} == {"BasicTransformerBlock"}
    found = blocks.blocks_of(unet())
    assert {type(block).__name__ for block in found} == {"ResnetBlock2D", "Attention", "Downsample2D", "Upsample2D"}
    assert len(found) == 14
    with pytest.raises(scm.UserError, match="has no blocks"):
        scm.blockwise(nn.Linear(2, 2), recompute=True)


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("make, cond", [(Transformer, None), (partial(unet, dropout=0.2), None), (dit, LABELS)])
def test_recomputing_anyones_blocks_changes_nothing(make, cond, half):
    net, at = make(), point()
    recomputing = scm.blockwise(copy.deepcopy(net), recompute=True)
    assert recomputing.state_dict().keys() == net.state_dict().keys()
    with torch.autocast("cpu", torch.bfloat16, enabled=half):
        assert max(map(error, results(recomputing, at, cond), results(net, at, cond))) < (0.03 if half else 1e-5)


@pytest.mark.cpu
@pytest.mark.parametrize("how", ["its own", "ours"])
@pytest.mark.parametrize("kind", ["unet", "dit"])
def test_a_diffusers_network_recomputes_in_under_half_the_memory(kind, how):
    if kind == "unet":
        net, cond = unet(layers_per_block=3, block_out_channels=(16, 32), attention_head_dim=None), None
    else:
        net, cond = dit(num_layers=8, sample_size=32, attention_head_dim=16), torch.zeros(8, dtype=torch.long)
    x = torch.randn(8, 3, 32, 32)

    def step():
        torch.manual_seed(0)
        net.zero_grad()
        scm.ConsistencyLoss(net)(x, cond, step=500).loss.backward()
        return flat(p.grad for p in net.parameters())

    expected, plain = step(), peak_memory(step)
    net.enable_gradient_checkpointing() if how == "its own" else scm.blockwise(net, recompute=True)
    assert error(step(), expected) < 1e-4
    assert peak_memory(step) < plain / 2


def assert_compiles(net, cond, **options):
    at = point()
    expected = results(net, at, cond)
    compiling.faults.clear()
    found = results(scm.blockwise(net, compile=True, **options), at, cond)
    assert compiling.faults and not any(compiling.faults.values()), compiling.faults
    assert max(map(error, found, expected)) < 1e-4 and not found[1].requires_grad


@pytest.mark.cpu
@pytest.mark.parametrize("recompute", [False, True])
def test_anyones_block_is_traced_whole(recompute, monkeypatch):
    graphs = []

    def compiler(graph, **_):
        return torch.compile(graph, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)

    monkeypatch.setattr(compiling, "compile_function", compiler)
    monkeypatch.setattr(compiling, "faults", {})
    assert_compiles(Transformer(), None, recompute=recompute)
    assert len(graphs) == (4 if recompute else 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make, cond", [(Transformer, None), (unet, None), (partial(unet, dropout=0.2), None), (dit, LABELS)]
)
def test_anyones_blocks_compile(make, cond, monkeypatch):
    monkeypatch.setattr(compiling, "faults", {})
    assert_compiles(make(), cond)


@pytest.mark.slow
@pytest.mark.parametrize("half", [False, True])
def test_the_rules_for_long_sequences_compile(half, monkeypatch):
    monkeypatch.setattr(compiling, "faults", {})
    monkeypatch.setattr(lean, "FEWEST", 0)
    net, at = dit(attention_head_dim=4, num_attention_heads=4), point()
    with torch.autocast(at[0].device.type, torch.bfloat16, enabled=half):
        expected = results(net, at, LABELS)
        found = results(scm.blockwise(net, compile=True), at, LABELS)
    assert compiling.faults and not any(compiling.faults.values()), compiling.faults
    assert max(map(error, found, expected)) < (0.05 if half else 1e-4)


def test_a_block_that_cannot_be_traced_runs_as_it_is(monkeypatch, capsys):
    class Branching(Block):
        def forward(self, h, *, t, scale):
            return super().forward(h, t=t, scale=scale if t[0] < 1 else -scale)

    monkeypatch.setattr(compiling, "faults", {})
    net, at = Transformer(), point()
    net.blocks = nn.ModuleList([Branching()])
    expected = results(net, at)
    assert max(map(error, results(scm.blockwise(net, compile=True), at), expected)) < 1e-6
    assert "failed its check" in capsys.readouterr().err


@pytest.mark.cpu
def test_a_recipe_recomputes_the_users_network(ok, monkeypatch):
    own = {key: value for key, value in TINY.items() if not key.startswith("net.")}
    own |= {"net.name": "test_modules:Transformer", "eval.every": 0, "optimizer.name": "adam", "optimizer.eps": 1e-3}
    ok("train", "demo", *words(own), "out=plain")
    calls, recomputed = [], blocks.recomputed
    monkeypatch.setattr(blocks, "recomputed", lambda *args, **more: calls.append(1) or recomputed(*args, **more))
    ok("train", "demo", *words(own), "net.checkpointing=true", "out=lean")
    assert calls
    torch.testing.assert_close(last_checkpoint("lean"), last_checkpoint("plain"), atol=1e-4, rtol=1e-3)
