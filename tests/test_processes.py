import contextlib
import json

import pytest
import sharded
import torch
from helpers import (
    GENTLE,
    OBJECTIVES,
    ROOT,
    TOY,
    VARIANTS,
    error,
    finish,
    free_port,
    last_checkpoint,
    lines,
    objective,
    start,
    torchrun,
    words,
)

import scm

pytestmark = [] if torch.cuda.device_count() > 1 else pytest.mark.cpu
ODD = TOY | {"batch": 13, "pretrain.batch": 13, "data.labels": True, "lr": 1e-3}
if torch.cuda.device_count() > 1:  # where Muon rounds to bf16
    ODD |= GENTLE
NAMES = [*OBJECTIVES, *VARIANTS, "examples.shortcut:Shortcut"]


def assert_close(a, b):
    torch.testing.assert_close(last_checkpoint(a), last_checkpoint(b), atol=3e-5, rtol=1e-3)


@pytest.fixture(scope="module")
def two(tmp_path_factory, tiny_run):
    """A folder of runs by two processes. `grown` was begun by one."""
    with contextlib.chdir(folder := tmp_path_factory.mktemp("two")):
        scm.train("toy", ODD | {"steps": 4}, out="grown")
        runs = [ODD | objective(name) | {"out": name, "micro_batch": 4} for name in NAMES]
        runs += [ODD | {"out": "grown", "eval.every": 4}, ODD | {"out": "spoiled"}]
        runs += [ODD | {"out": "half", "precision": "fp16"}]
        script = ROOT / "tests/several.py", json.dumps(runs), tiny_run
        finish(torchrun("--nproc_per_node=2", f"--master_port={free_port()}", *script))
    return folder


@pytest.mark.parametrize("name", NAMES)
def test_two_processes_with_micro_batches_give_one_processs_weights(two, name):
    run = scm.train("toy", ODD | objective(name))
    assert_close(two / name, run)
    ours, theirs = ([line["loss"] for line in lines(folder / "metrics.jsonl")] for folder in (run, two / name))
    assert theirs == pytest.approx(ours, rel=1e-3, abs=1e-5)


def test_replayed_steps_of_two_processes_give_one_processs_weights(two):
    assert (two / "replayed-0.txt").read_text() == (two / "replayed-1.txt").read_text() == "12 replays"
    assert_close(two / "replayed", scm.train("toy", ODD | {"objective.name": "vsd"}))


def test_all_processes_keep_one_loss_scale(two):
    assert float((two / "scale-0.txt").read_text()) == float((two / "scale-1.txt").read_text()) > 2**12


def test_a_run_resumes_on_more_devices(two):
    scm.train("toy", ODD | {"steps": 4})
    assert_close(two / "grown", scm.train("toy", ODD))


def test_one_processs_bad_step_is_skipped_by_all(two):
    state = last_checkpoint(two / "spoiled")
    assert state["skips"][0] == 1 and state["counts"][0] == 7 and all(x.isfinite().all() for x in state.values())


def test_sampling_and_scoring_are_shared_out(two, tiny_run):
    model = scm.load(tiny_run)
    expected = [score["fd"] for score in scm.evaluate(model, n=40, features="random")]
    for rank in (0, 1):
        samples, scores = torch.load(two / f"made-{rank}.pt")
        torch.testing.assert_close(samples, model.sample(21))
        assert [score["fd"] for score in scores] == pytest.approx(expected, rel=1e-3)


@pytest.mark.cpu
@pytest.mark.slow
def test_two_machines_over_loopback():
    common = "--nnodes=2", "--nproc_per_node=1", f"--master_port={free_port()}", ROOT / "train.py", "toy", *words(ODD)
    for node in [torchrun(f"--node_rank={rank}", *common) for rank in (0, 1)]:
        assert "Warning" not in finish(node)
    assert_close("runs/toy", scm.train("toy", ODD, out="alone"))


@pytest.mark.cpu
@pytest.mark.slow
def test_sharded_blocks_give_one_processs_weights():
    finish(torchrun("--nproc_per_node=2", f"--master_port={free_port()}", ROOT / "tests/sharded.py"))
    for name in sharded.CASES:
        weights, held = torch.load(f"{name}.pt")
        expected, whole = sharded.trained(name, shard=False)
        assert error(weights, expected) < (0.02 if "muon" in name else 1e-3), name
        assert held < 0.6 * whole


def test_accelerate_launch():
    launch = "-m", "accelerate.commands.launch", ROOT / "train.py", "toy", *words(TOY)
    assert "Saved runs/toy/model" in finish(start(*launch))
    assert_close("runs/toy", scm.train("toy", TOY, out="direct"))


@pytest.mark.slow
@pytest.mark.cpu
def test_two_processes_exit_cleanly_fifty_times():
    for number in range(50):
        command = ROOT / "train.py", "toy", "init_from=null", "steps=20", f"out=run-{number}"
        assert "terminate called" not in finish(
            torchrun("--nproc_per_node=2", f"--master_port={free_port()}", *command)
        )
