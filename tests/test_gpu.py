"""Every objective, network and command on a CUDA device: the simulated one or, under `make test-gpu`, the card."""

import gc
import json
import math
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    OBJECTIVES,
    TINY,
    TOY,
    VARIANTS,
    error,
    flat,
    last_checkpoint,
    lines,
    make_net,
    objective,
    scorer_for,
    words,
)
from PIL import Image

from scm.data import synthetic

pytest.importorskip("triton")

from simulation import simulated_cuda

import scm
import scm.models.export
import scm.studies.runner
from scm.models.model import Model
from scm.objectives import jumps
from scm.objectives.continuous import ConsistencyLoss
from scm.runtime import processes
from scm.runtime.cuda_graphs import forbid_synchronization
from scm.runtime.hardware import Timing, true_fp32
from scm.runtime.randomness import Draws
from scm.tangent import compiling, kernels
from scm.training import doctor, loop, replay
from scm.training.planning.plan import dry_plan, make_plan
from scm.training.step import Trainer

ALONE = {key: value for key, value in TINY.items() if "pretrain" not in key}
ALONE |= {"steps": 40, "eval.every": 0, "preview_every": 0, "precision": "auto", "init_from": None}
NETS = {
    "unet": {"net.dropout": 0.1, "data.flip": True, "net.multipliers": [1, 1]},
    "ddpm": {"net.layout": "ddpm", "net.multipliers": [1, 1], "net.conditioning": "add", "precision": "fp16"},
    "edm2": {"net.name": "edm2", "net.dropout": 0.1, "optimizer.name": "radam", "ema.name": "half_life"},
    "dit": {"net.name": "dit", "net.multipliers": None, "net.width": 16, "net.dropout": 0.1},
    "recomputed": {"net.checkpointing": True, "net.dropout": 0.1, "micro_batch": 3},
}
heavy = pytest.mark.slow_without_a_card


@pytest.fixture
def gpu():
    if torch.cuda.is_available():
        yield torch.device("cuda", 0)
    else:
        with simulated_cuda() as simulated:
            yield simulated.device


def trainer(device, recipe="demo", **overrides):
    """An untrained teacher will do."""
    settings = (
        ALONE if recipe == "demo" else {"init_from": None, "eval.every": 0, "batch": 12, "steps": 40}
    ) | overrides
    settings = {key: value for key, value in settings.items() if (key, value) != ("net.multipliers", None)}
    distils = settings.get("objective.name") in ("scd", "cd", "vsd", "reflow")
    if distils:
        settings |= {"teacher": recipe, "pretrain.init_from": None, "pretrain.objective.name": "diffusion"}
    plan = make_plan(recipe, settings, device)
    if distils:
        torch.manual_seed(0)
        info = plan.first.info
        plan.models["teacher"] = Model(make_net(info.form.shape, len(info.form.classes), **info.net).eval(), info)
    return Trainer(plan, processes.accelerator())


def weights_and_average(made):
    return flat([*made.optimizer.weights, *made.average.weights.values()])


def assert_replays_without_waiting(device, steps, **settings):
    """Ordinary and replayed steps come to the same weights, and once prepared neither waits."""
    moved = []
    for graph in (False, True):
        made = trainer(device, cuda_graph=graph, **settings)
        start = weights_and_average(made)
        for step in steps:
            made.prepare(step)
            with forbid_synchronization():
                made.step(step)
        assert bool(made.decision.replay) == graph, made.decision.reason
        assert start.is_cuda and made.tally.skips.tolist() == [0, 0]
        moved.append(weights_and_average(made) - start)
    assert error(*moved) < (1e-6 if simulated() else 0.05)  # a card's sums differ in their order from call to call


def simulated():
    return torch.cuda.get_device_properties(0).name == "Simulated"


@pytest.mark.parametrize("name", [*OBJECTIVES, *VARIANTS, "discrete", "guided"])
def test_each_objective_replays_and_never_waits(gpu, name):
    special = {"discrete": {"objective.levels": 64}, "guided": {"objective.name": "scd", "objective.guidance": [1, 2]}}
    settings = special.get(name, objective(name)) | {"data.labels": True, "net.width": 16, "net.blocks": 2}
    assert_replays_without_waiting(gpu, [0, 1, 2, 20, 39], recipe="toy", **settings)


@pytest.mark.parametrize(
    "name", [name if name in ("unet", "dit") else pytest.param(name, marks=heavy) for name in NETS]
)
def test_each_network_replays_and_never_waits(gpu, name):
    assert_replays_without_waiting(gpu, [10, 11, 30], **NETS[name])


@heavy
@pytest.mark.parametrize("shape", [(3,), (1, 8, 8)])
def test_a_cond_replays_and_never_waits(gpu, shape):
    np.savez("data.npz", x=synthetic.shapes(16, 8, 0)[0], cond=np.random.RandomState(0).randn(16, *shape))
    settings = {"data.source": "data.npz", "data.flip": True, "objective.name": "diffusion"}
    assert_replays_without_waiting(gpu, [10, 11, 30], **settings)


@pytest.mark.parametrize("settings", [{}, {"layout": "ddpm"}, {"name": "edm2"}], ids=str)
def test_each_weight_gets_the_gradient_that_a_cpu_gives_it(gpu, settings):
    net = make_net((3, 16, 16), width=16, multipliers=[1, 1], blocks=1, **settings)
    x, dx, pull = torch.randn(3, 4, 3, 16, 16)
    t, dt = torch.rand(2, 4)

    def results(device):
        with true_fp32(), kernels.allowed(False):
            F, J = scm.jvp(net.to(device), *(part.to(device) for part in (x, t, dx, dt)))
            matrices = [parameter for parameter in net.parameters() if parameter.ndim > 1]
            return [part.detach().cpu() for part in (F, J, *torch.autograd.grad(F, matrices, pull.to(device)))]

    assert max(map(error, results(gpu), results("cpu"))) < 1e-3


def test_the_anchors_own_pass_replays_and_never_waits(gpu, monkeypatch):
    monkeypatch.setitem(jumps.REPAYS_A_PASS, "cuda", 1)
    assert_replays_without_waiting(gpu, [0, 1, 30], recipe="toy", **objective("flow map"), **{"data.labels": True})


@heavy
def test_two_passes_share_their_dropout_in_a_replay(gpu):
    assert_replays_without_waiting(gpu, [0, 1, 30], **{"objective.name": "ict", "net.dropout": 0.3})


def test_a_users_network_never_waits_and_is_not_replayed_unasked(gpu):
    made = trainer(gpu, "toy", steps=1000, **{"net.name": "helpers:Own"})
    made.prepare(0)
    with forbid_synchronization():
        made.step(0)
    assert "own network" in made.decision.reason


@pytest.mark.parametrize("frozen", ["warm-up", "rate", "wait"])
def test_a_graph_that_would_be_wrong_is_refused(gpu, frozen, monkeypatch, capsys):
    expected = trainer(gpu, "toy", cuda_graph=False, **{"objective.warmup": 20})
    continuous, given = ConsistencyLoss.continuous, Draws.given
    if frozen == "warm-up":
        monkeypatch.setattr(
            ConsistencyLoss, "continuous", lambda s, x, c, r, now: continuous(s, x, c, min(1, now.step / 20), now)
        )
    elif frozen == "wait":
        monkeypatch.setattr(ConsistencyLoss, "continuous", lambda s, x, c, r, now: continuous(s, x, c, float(r), now))
    else:  # the update's numbers, and those alone, are 0-dimensional
        for cls in (replay._Noting, replay._Fixed):
            monkeypatch.setattr(
                cls, "given", lambda now, make, like, own=cls.given: (own if like.ndim else given)(now, make, like)
            )
    made = trainer(gpu, "toy", cuda_graph=True, **{"objective.warmup": 20})
    for step in range(3):
        made.step(step), expected.step(step)
    assert not made.decision.replay and "is not replayed" in capsys.readouterr().err
    assert {"warm-up": "gradient", "rate": "update", "wait": "RuntimeError"}[frozen] in made.decision.reason
    assert error(flat(made.optimizer.weights), flat(expected.optimizer.weights)) < 1e-4


@pytest.mark.parametrize("launching, kept", [(3.0, True), (1.0, False)])
def test_a_graph_is_kept_only_if_it_is_faster(gpu, launching, kept, monkeypatch):
    seconds = iter([0.0, launching / 100, 0.01])  # the exchange, an ordinary step, a replay
    monkeypatch.setattr("scm.training.rehearsal.timed", lambda *_: Timing(0, next(seconds)))
    made = trainer(gpu, "toy", steps=1000)
    made.prepare(0)
    assert bool(made.decision.replay) == kept


def test_a_replayed_bad_step_is_skipped(gpu):
    made = trainer(gpu, cuda_graph=True)
    made.step(0)
    before = weights_and_average(made), flat(made.optimizer.state().values())
    made.feed.spread.fill_(torch.nan)
    made.step(1)
    assert made.decision.replay and made.tally.skips.tolist() == [1, 1]
    assert all(map(torch.equal, before, (weights_and_average(made), flat(made.optimizer.state().values()))))


@pytest.mark.parametrize("name", ["diffusion", "scd", "cd"])
def test_the_graphs_that_are_checked_are_those_that_run(gpu, name, monkeypatch):
    checked, used, judging = set(), set(), []
    fault = compiling._fault

    def compiled(body):
        def run(block, *args):
            (checked if judging else used).add((repr(block), compiling.probing.signature(args)))
            return body(block, *args)

        return run

    def judged(*args):
        judging.append(True)
        return fault(*args), judging.clear()

    monkeypatch.setattr(compiling, "compiled_version", compiled)
    monkeypatch.setattr(compiling, "_fault", lambda *args: judged(*args)[0])
    monkeypatch.setattr(compiling, "faults", {})
    made = trainer(gpu, compile=True, **{"objective.name": name})
    made.prepare(0)
    used.clear()
    with forbid_synchronization():
        made.step(0)
    assert used == checked and not any(compiling.faults.values())


@heavy
def test_every_command(gpu, ok):
    ok("train", "demo", *words(TINY | {"precision": "auto", "data.labels": True, "steps": 3, "pretrain.steps": 2}))
    assert "x cuda, steps 4 to 4" in ok("train", "runs/demo/config.yaml", "out=runs/demo", "steps=4").err
    Image.fromarray(np.zeros((8, 8, 3), np.uint8)).save("in.png")
    Image.fromarray(np.eye(8, dtype=bool)).save("mask.png")
    few = "--n", 16, "--features", "random"
    ok("sample", "runs/demo", "--steps", 2, "--n", 5, "--interpolate", 1)
    ok("sample", "runs/demo/teacher", "--steps", 2, "--n", 5, "--guidance", 2, "--out", "all.npz")
    assert all(score["fd"] > 0 for score in json.loads(ok("eval", "runs/demo", *few, "--metrics", "all", "--json").out))
    for task in ("inpaint", "--mask", "mask.png"), ("colorize",), ("stroke",):
        ok("edit", "runs/demo", "in.png", "--steps", 2, "--out", f"{task[0]}.png", "--task", *task)
    assert "Times" in ok("tune", "runs/demo", *few).out
    assert "This model is bad" in ok("report", "runs/demo", "--n", 8).out
    ok("timesteps", "uniform")
    study = {
        "recipe": "toy",
        "overrides": TOY | {"eval.n": 16},
        "variants": {"a": {}},
        "seeds": 0,
        "plots": ["tangent"],
    }
    Path("study.yaml").write_text(json.dumps(study | {"workers": 1}))
    assert Path(ok("ablate", "study.yaml").out.strip()).exists()


@heavy
def test_a_pipeline_and_a_vae(gpu, ok):
    from test_interop import pipeline, vae

    pipeline(), vae("vae")
    ok("convert", "ddpm", "--out", "ours")
    ok("sample", "ddpm", "--steps", 2, "--n", 2)
    ok("train", "demo", *words(ALONE | {"steps": 2, "objective.name": "scd", "teacher": "ddpm"}))
    np.save("images.npy", np.random.default_rng(0).integers(256, size=(8, 3, 8, 8), dtype=np.uint8))
    ok("train", "demo", *words(ALONE | {"steps": 2, "data.source": "images.npy", "data.vae": "vae", "out": "latent"}))
    assert scm.load("latent").sample(2).shape == (2, 3, 8, 8)


def test_export_takes_the_model_off_the_device(gpu, ok, tiny_run, monkeypatch):
    """The exporter's own tracing cannot run under the simulation."""

    def export(sampler, inputs, **_):
        raise scm.UserError(f"tracing on {sampler(*inputs).device}")

    monkeypatch.setattr(torch.onnx, "export", export)
    with pytest.raises(scm.UserError, match="tracing on cpu"):
        scm.models.export.export(scm.load(tiny_run), Path("sampler.onnx"))


@heavy
def test_the_doctor(gpu, ok, monkeypatch):
    monkeypatch.setattr("scm.training.rehearsal.LONGEST_LAUNCH", math.inf)  # however slow the simulation is
    monkeypatch.setattr(doctor, "NETWORKS", {"demo": doctor.Network((3, 8, 8), 4, 4, {"net.width": 16})})
    report = json.loads(ok("doctor", "--json").out)
    assert [check["passed"] for check in report["checks"]][:5] == [True] * 5
    (row,) = report["networks"]
    assert row["images_per_s"] > 0 and row["kernel_shapes"] > 0 and "times as fast" in row["cuda_graph_reason"]
    assert report["kernels"] and not any(verdict["faults"] for verdict in report["kernels"])


def test_samples_are_the_cpus(gpu, tiny_run):
    assert error(scm.load(tiny_run).sample(8), scm.load(tiny_run, "cpu").sample(8)) < 1e-4


def test_a_long_sampling_is_compiled_and_survives_a_broken_compiler(gpu, tiny_run, monkeypatch):
    def broken(body):
        raise RuntimeError("no compiler")

    model = scm.load(tiny_run)
    expected = model.sample(7, batch=3)
    monkeypatch.setattr(compiling, "compiled_version", broken)
    monkeypatch.setattr(compiling, "faults", {})
    monkeypatch.setitem(scm.models.sampler.REPAYS_COMPILING, "cuda", 0)
    assert error(model.sample(7, batch=3), expected) < 1e-4
    assert compiling.faults and all("no compiler" in fault for fault in compiling.faults.values())


@pytest.mark.parametrize("steps", [2, 6])
def test_a_compiled_sampler_replays_one_graph_on_new_inputs(gpu, guided_run, monkeypatch, steps):
    eager, compiled = scm.load(guided_run), scm.load(guided_run, compile=True)
    compiled.sample(3, steps)
    replays, replay_graph = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay_graph(graph)))
    options = {"seed": 1, "label": 1, "guidance": 3}
    assert error(compiled.sample(3, steps, **options), eager.sample(3, steps, **options)) < 1e-4
    assert len(replays) == 1


def test_scoring_does_not_wait_for_each_batch(gpu, tiny_run, monkeypatch):
    model, share_out = scm.load(tiny_run), processes.share_out
    scorer = scorer_for(model, None, "random")
    expected = scorer.score(model, 32, 2)["fd"]

    def strict(work, jobs):
        with forbid_synchronization():
            yield from share_out(work, jobs)

    monkeypatch.setattr(processes, "share_out", strict)
    assert scorer.score(model, 32, 2, batch=8)["fd"] == pytest.approx(expected, rel=1e-3)


def test_fp32_turns_tf32_off_and_back_on(gpu, tiny_run, monkeypatch):
    seen, convolve = [], torch.nn.functional.conv2d
    made, model = trainer(gpu, precision="fp32"), scm.load(tiny_run)
    loss = scm.ConsistencyLoss(model.net, levels=64)
    monkeypatch.setattr(
        torch.nn.functional, "conv2d", lambda *args: seen.append(torch.backends.cudnn.allow_tf32) or convolve(*args)
    )
    made.objective.net.stem.weight.register_hook(lambda _: seen.append(torch.backends.cudnn.allow_tf32))
    made.step(0), model.sample(2), loss(torch.randn(2, 3, 8, 8, device=gpu))
    assert seen and not any(seen) and torch.backends.cudnn.allow_tf32


def test_the_first_stage_is_gone_when_the_second_starts(gpu, monkeypatch):
    stages, alive, train = [], [], loop._train

    def watched(plan, trainer, *others):
        alive.extend(stage() is not None for stage in stages)
        stages.extend(weakref.ref(part) for part in (trainer.objective.net.head.weight, trainer.objective, plan.scorer))
        train(plan, trainer, *others)

    monkeypatch.setattr(loop, "_train", watched)
    gc.disable()
    try:
        scm.train("toy", TOY | {"eval.every": 100, "eval.n": 16})
    finally:
        gc.enable()
    assert alive == [False] * 3


@pytest.mark.slow
@pytest.mark.cpu
def test_a_study_keeps_nothing_on_the_device_while_its_runs_train(monkeypatch, ok):
    held, train = [], scm.studies.runner._train
    study = {"recipe": "demo", "overrides": TINY | {"steps": 1, "pretrain.steps": 1}, "variants": {"a": {}}, "seeds": 0}
    Path("study.yaml").write_text(json.dumps(study | {"workers": 1}))
    with simulated_cuda() as gpu:
        monkeypatch.setattr(scm.studies.runner, "_train", lambda job: (held.append(gpu.allocated()), train(job)))
        ok("ablate", "study.yaml")
    assert held[0] == 0


@pytest.mark.cpu
def test_micro_batch_goes_by_free_memory():
    sizes = []
    for taken in (0, 16):
        with simulated_cuda(values=False, gib=24, taken_gib=taken) as gpu:
            plan = dry_plan("cifar10-sct", {"init_from": None}, gpu.device)
        sizes.append(plan.config.micro_batch)
        assert plan.cost.memory(sizes[-1]) < (24 - taken) * 2**30
    assert sizes[1] < sizes[0] / 2


@pytest.mark.cpu
@pytest.mark.parametrize(
    "steps, use_kernels, expected", [(3000, True, False), (3000, False, True), (400_000, True, True)]
)
def test_a_unet_on_the_norm_kernel_compiles_only_in_a_long_run(steps, use_kernels, expected):
    with simulated_cuda(values=False) as gpu:
        plan = dry_plan("cifar10-sct", {"init_from": None, "steps": steps, "kernels": use_kernels}, gpu.device)
    assert plan.config.compile == expected


@pytest.mark.cpu
def test_kernels_launch_on_their_tensors_card(tiny_run):
    launches = []
    with simulated_cuda(values=False, index=1) as gpu:
        gpu.on_launch = lambda kernel, *_: launches.append(kernel)
        net, x = scm.load(tiny_run, "cuda:1").net, torch.zeros(2, 3, 8, 8, device="cuda:1")
        with torch.autocast("cuda", torch.bfloat16):
            scm.jvp(net, x, x.new_ones(2), x, x.new_ones(2))[0].sum().backward()
    assert len(set(launches)) == 3 and kernels.INSTALLED


@pytest.mark.cpu
def test_the_simulation_catches_what_a_card_would():
    with simulated_cuda() as gpu:
        x = torch.ones(3, device="cuda")
        with pytest.raises(AssertionError, match="mixes"):
            x + torch.ones(3)
        with pytest.raises(AssertionError, match="generator"):
            torch.randn(3, device="cuda", generator=torch.Generator())
        for wait in (x.tolist, x[0].item, x.nonzero, lambda: torch.ones(3).to("cuda"), lambda: x[x > 0]):
            with forbid_synchronization(), pytest.raises(RuntimeError, match="waits"):
                wait()
        assert (2 * x).tolist() == [2, 2, 2] and x.device == gpu.device


@pytest.mark.slow
def test_the_papers_recipe_starts_samples_and_scores(gpu, ok):
    short = {"steps": 2, "batch": 2, "data.source": "shapes", "preview_every": 0, "eval.every": 0, "compile": True}
    ok(
        "train",
        "cifar10-sct",
        *words(short | {f"pretrain.{key}": short[key] for key in ("steps", "batch", "preview_every")}),
    )
    ok("sample", "runs/cifar10-sct", "--steps", 2, "--n", 2)
    assert "2 steps: Frechet" in ok("eval", "runs/cifar10-sct", "--steps", 2, "--n", 8, "--features", "random").out
    assert (
        last_checkpoint("runs/cifar10-sct")["counts"][0] == 2 and lines("runs/cifar10-sct/metrics.jsonl")[-1]["g_norm"]
    )


@pytest.mark.cpu
def test_the_cifar10_step_moves_under_100_gigabytes():
    from benchmarks import traffic

    moved = traffic.of_step("cifar10", batch=512)
    assert 70e9 < moved.total() - moved["attention"] < 100e9
