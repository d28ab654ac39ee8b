import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from helpers import ROOT, TINY, TOY, words

import scm
from scm.config import recipes
from scm.training.planning import cost
from scm.training.planning.imagined import Meter
from scm.training.planning.plan import dry_plan

CPU = torch.device("cpu")


def dry(ok, *arguments):
    return list(yaml.safe_load_all(ok("train", *arguments, "--dry-run").out))[-1]


def test_a_file_as_people_save_it(ok, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    Path("mine.yaml").write_bytes("\ufeffbase: toy\r\nlr: 1e-4\r\nsteps: 10_000\r\nnet.width: 8\r\n".encode())
    config = dry(ok, "~/mine.yaml", "batch=1_024", "optimizer.eps=1e-9")
    assert (config["lr"], config["steps"], config["batch"], config["optimizer"]["eps"]) == (1e-4, 10_000, 1024, 1e-9)
    assert config["net"]["width"] == 8 and config["objective"]["warmup"] == 1000 and not Path("runs").exists()


def test_a_new_name_starts_from_its_own_defaults():
    recipe = {"objective.name": "sct", "objective.weighting": False, "objective.c": 1, "time.mean": 0}
    changed = recipes.overlay(recipe, {"objective.name": "diffusion", "time.name": "logit_normal"})
    assert changed == {"objective.name": "diffusion", "time.name": "logit_normal"}


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("dmeo", "did you mean 'demo'"),
        ("missing.yaml", "no such recipe"),
        ("toy stpes=3", "did you mean 'steps'"),
        ("toy net.widht=3", "did you mean 'net.width'"),
        ("toy pretrain.stpes=3", "did you mean 'steps'"),
        ("toy lr=1 lr=2", "lr is given twice"),
        ("toy lr=fast", "lr must be auto or a number"),
        ("toy lr=.nan", "lr must be auto or a number"),
        ("toy steps=0", "steps must be at least 1"),
        ("toy steps", "write key=value"),
        ("toy objective=scd", "objective.name=scd"),
        ("toy objective.name=diffusion objective.c=1", "objective.c"),
        ("toy time.name=uniform time.mean=1", "time.mean"),
        ("toy data.source=nowhere", "no such data"),
        ("toy init_from=nowhere", "no such model"),
        ("toy objective.name=scd init_from=null", "needs a teacher"),
        ("toy objective.name=scd objective.guidance=2", "needs labels"),
        ("toy net.name=unet", "needs images"),
        ("toy eval.features=random", "need images"),
        ("toy trackers=[nothing]", "tracker 'nothing'"),
        ("images", "give data.source"),
        ("demo net.patch=4 net.width=16", "cannot carry"),
        ("demo eval.features=inception eval.weights=none.pth", "cannot load the weights"),
        ("demo batch=10000000 micro_batch=10000000", "use micro_batch="),
    ],
)
def test_bad_input_gets_one_line_before_any_training(refused, arguments, message):
    assert message in refused("train", *arguments.split())
    assert not Path("runs").exists()


@pytest.mark.parametrize("text", ["lr: 1\nlr: 2", "net: {width: 8}\nnet.width: 9"])
def test_a_repeated_key_in_a_file(refused, text):
    Path("twice.yaml").write_text(text)
    line = refused("train", "twice.yaml")
    assert "duplicate key lr" in line or "net.width is given twice" in line


def test_a_teacher_that_does_not_fit(refused, tiny_run):
    distil = "train", "demo", "objective.name=scd", "init_from=null"
    assert "shape (3, 8, 8)" in refused(*distil, f"teacher={tiny_run}/teacher")
    assert "0 classes" in refused(*distil, f"teacher={tiny_run}/teacher", "data.size=8", "data.labels=true")
    assert "must be a diffusion model" in refused(*distil, f"teacher={tiny_run}", "data.size=8")


def test_nothing_is_overwritten(ok, refused):
    Path("papers").mkdir()
    Path("papers/thesis.txt").write_text("mine")
    assert "is no run" in refused("train", "toy", "out=papers")
    ok("train", "toy", *words(TOY))
    before = Path("runs/toy/model/model.safetensors").read_bytes()
    assert "lr: 0.01 -> 0.5" in refused("train", "toy", *words(TOY | {"lr": 0.5}))
    assert "is finished" in ok("train", "toy", *words(TOY)).err
    assert Path("runs/toy/model/model.safetensors").read_bytes() == before


@pytest.mark.cpu
def test_a_runs_config_trains_the_same_model(ok, tiny_run):
    ok("train", tiny_run / "config.yaml", "out=again")
    assert Path("again/model/model.safetensors").read_bytes() == (tiny_run / "model/model.safetensors").read_bytes()


def test_a_model_imports_code_only_when_asked(ok, refused):
    own = {key: value for key, value in TOY.items() if key != "net.width"} | {"net.name": "helpers:Own"}
    ok("train", "toy", *words(own))
    assert "--trust-code" in refused("sample", "runs/toy")
    assert "trust" in refused("train", "toy", "init_from=runs/toy", "out=next")
    ok("sample", "runs/toy", "--trust-code")


def test_an_unreadable_or_newer_model(refused, tiny_run):
    shutil.copytree(tiny_run / "model", "model")
    config = json.loads(Path("model/config.json").read_text())
    Path("model/model.safetensors").write_bytes(b"cut short")
    assert "cannot read the model" in refused("sample", "model")
    Path("model/config.json").write_text(json.dumps(config | {"format_version": 99}))
    assert "format version 99" in refused("sample", "model")


@pytest.mark.parametrize("path", sorted(recipes.BUILT_IN.glob("*.yaml")), ids=lambda path: path.stem)
def test_every_recipe_is_valid(path):
    from scm.config import schema as config

    assert config.to_config(recipes.read(path.stem)).steps > 0


def test_a_dry_run_gives_the_papers_figures(ok):
    text = ok("train", "cifar10-sct", "--dry-run").out.rpartition("---")[2]
    config = yaml.safe_load(text)
    assert (config["batch"], config["lr"], config["objective"]["warmup"]) == (512, 1e-4, 10_000)
    assert "parameters: 60,049,667" in text
    assert float(text.split("arithmetic: ")[1].split()[0]) == pytest.approx(170, rel=0.02)


@pytest.mark.cpu
@pytest.mark.parametrize("net", ["unet", "edm2", "dit"])
def test_a_large_networks_memory_is_told_as_a_real_step_would_tell_it(net, monkeypatch):
    plan = dry_plan("demo", {"net.name": net, "init_from": None, "precision": "fp32"}, CPU)
    real = cost.measure(plan.config, plan.info, CPU)
    monkeypatch.setattr(cost, "SLOW_ON_CPU", 0)
    assert cost.measure(plan.config, plan.info, CPU).memory(32) == pytest.approx(real.memory(32), rel=0.15)


def test_an_imagined_operation_gives_what_a_real_one_does_each_time():
    """Calls that are nearly alike must not share a kept answer."""

    def traits(device):
        whole = torch.ones(2, 3, dtype=torch.int64, device=device)
        turned = torch.ones(3, 2, dtype=torch.int64, device=device).T
        with Meter() as meter:
            made = [whole * 1, whole * 1.0, turned * 1.0, turned.double() * 1.0, whole.sum(0), whole.sum(1)]
            made += [whole.sum(1, dtype=torch.int32), torch.ops.aten._unsafe_view(whole, [6])]
            made += [whole[torch.tensor(rows)] for rows in ([True, True], [True, False])]
        return meter.held, [(x.shape, x.stride(), x.dtype) for x in made]

    assert traits("meta") == traits("meta") == traits("cpu")


@pytest.mark.cpu
@pytest.mark.parametrize(
    "flags, precision",
    [("sse4a", "fp32"), ("sse4a avx512_bf16", "bf16"), ("avx512_bf16", "fp32"), ("avx512_bf16 amx_bf16", "bf16")],
    ids=["Zen 3", "Zen 4", "Xeon without AMX", "Xeon with AMX"],
)
def test_a_cpu_takes_bf16_only_where_it_is_faster(ok, monkeypatch, flags, precision):
    monkeypatch.setattr("torch.cpu.get_capabilities", lambda: dict.fromkeys(flags.split(), True))
    assert dry(ok, "demo")["precision"] == precision


def test_help_does_not_import_torch():
    code = "import sys, scm.cli.app; assert 'torch' not in sys.modules; scm.cli.app.main()"
    shown = subprocess.run([sys.executable, "-c", code, "--help"], capture_output=True, text=True, check=True).stdout
    assert all(
        name in shown for name in ("train", "sample", "eval", "convert", "timesteps", "ablate", "export", "doctor")
    )
    assert "..." not in shown.partition("Commands:")[2]  # no summary is cut short


def test_the_page_of_settings_is_current():
    sys.path.append(str(ROOT / "docs"))
    assert __import__("settings_page").page() == (ROOT / "docs/settings.md").read_text()


def test_python_takes_nested_settings():
    run = scm.train("demo", TINY, out=Path("mine"), objective={"name": "scd"}, optimizer={"name": "radam"})
    assert yaml.safe_load((run / "config.yaml").read_text())["optimizer"]["name"] == "radam"
