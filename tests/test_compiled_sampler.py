"""`scm.load(..., compile=True)` against eager sampling. The quick tests run the traced graph without Inductor."""

import pytest
import torch
import torch._inductor
from helpers import error, randomised

import scm


@pytest.fixture
def traced_graphs(monkeypatch):
    graphs = []
    monkeypatch.setattr(torch._inductor, "compile", lambda graph, *_: graphs.append(graph) or graph)
    return graphs


def load_both(run, device=None):
    """An eager and a compiled model on one network, in which no layer is zero."""
    compiled = scm.load(run, device, compile=True)
    randomised(compiled.net)
    return compiled.but(compiled_samplers=None), compiled


@pytest.mark.cpu
@pytest.mark.parametrize("steps", [1, 2, 6])
def test_one_graph_serves_every_seed_label_and_guidance_scale(guided_run, traced_graphs, steps):
    eager, compiled = load_both(guided_run)
    for options in {"seed": 0, "label": 0, "guidance": 1.5}, {"seed": 1, "label": 1, "guidance": 3}:
        assert error(compiled.sample(3, steps, **options), eager.sample(3, steps, **options)) < 1e-5
    assert len(traced_graphs) == 1


@pytest.mark.cpu
def test_a_guided_solver_gets_a_graph_for_each_scale(guided_run, traced_graphs):
    eager, compiled = load_both(guided_run / "teacher")
    for scale in 2, 3:
        assert error(compiled.sample(2, 5, guidance=scale), eager.sample(2, 5, guidance=scale)) < 1e-5
    assert len(traced_graphs) == 2


@pytest.mark.cpu
def test_a_weight_update_causes_a_recompilation(tiny_run, traced_graphs):
    _, compiled = load_both(tiny_run)
    compiled.sample(1)
    compiled.put({"head.bias": torch.ones_like(compiled.net.head.bias)})
    compiled.sample(1)
    assert len(traced_graphs) == 2


@pytest.mark.cpu
@pytest.mark.parametrize(
    "compiler", [lambda graph, *_: lambda *inputs: 2 * graph(*inputs), lambda *_: 1 / 0], ids=["wrong", "raising"]
)
def test_a_faulty_compiler_falls_back_to_eager_sampling(tiny_run, monkeypatch, capsys, compiler):
    monkeypatch.setattr(torch._inductor, "compile", compiler)
    eager, compiled = load_both(tiny_run)
    assert torch.equal(compiled.sample(2), eager.sample(2))
    assert "eager mode" in capsys.readouterr().err


@pytest.mark.slow_without_a_card
@pytest.mark.parametrize("steps, precision, tolerance", [(2, "fp32", 1e-4), (2, "bf16", 0.05), (6, "fp32", 1e-4)])
def test_inductor_matches_eager_sampling(guided_run, capsys, steps, precision, tolerance):
    eager, compiled = load_both(guided_run)
    for seed in 0, 1:
        options = {"seed": seed, "label": seed, "guidance": 2 + seed, "precision": precision}
        assert error(compiled.sample(2, steps, **options), eager.sample(2, steps, **options)) < tolerance
    assert "eager mode" not in capsys.readouterr().err
