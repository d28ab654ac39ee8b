"""Where a user waits on a CPU: one small sample, and a training step on a busy machine."""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch

import scm
from benchmarks.steps import DEFAULT, HOME, Races, trainer
from benchmarks.timing import Contender
from scm.models.export import export

BUSY_LOOP = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: pass"  # it ends with the benchmark
STEP_COUNT = 40


def time_one_sample(sizes: list[str], compiled: bool) -> Races:
    """Two steps of the demo's network on one thread. `ratio` is over the time of its ONNX file."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    trainer("demo", **DEFAULT, **{"net.skip": 0.1}).model().save(HOME / "latency")
    eager_model, compiled_model = (scm.load(HOME / "latency", "cpu", compile=flag) for flag in (False, True))
    export(eager_model, HOME / "latency.onnx", steps=2)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(HOME / "latency.onnx", options)
    generator = np.random.default_rng(0)

    def run_onnx() -> None:
        session.run(None, {"noise": generator.standard_normal((2, 1, 3, 16, 16), np.float32)})

    contenders = [Contender("ONNX Runtime", run_onnx)]
    for precision in sorted({"fp32", eager_model.precision()}):
        for name, model in {"model.sample": eager_model, "compile=True": compiled_model}.items():
            run = partial(model.sample, 1, steps=2, seed=None, precision=precision)
            run()
            contenders.append(Contender(f"{name}, {precision}", run))
    yield "one sample of the demo", contenders
    torch.set_num_threads(thread_count)


def time_busy_machine(sizes: list[str], compiled: bool) -> Races:
    """`scm train demo` by its own clock, beside one busy process for each core, and then alone."""
    cases = {
        "one thread": {"OMP_NUM_THREADS": "1"},
        "default": {},
        "OpenMP's own spin count": {"GOMP_SPINCOUNT": "300000"},
    }
    processes = [subprocess.Popen([sys.executable, "-c", BUSY_LOOP]) for _ in range(torch.get_num_threads())]
    yield "the demo's step, busy machine", [_make_demo_contender(*case) for case in cases.items()]
    for process in processes:
        process.kill()
    yield "the demo's step, idle machine", [_make_demo_contender(*case) for case in cases.items()]


def _make_demo_contender(name: str, environment: dict[str, str]) -> Contender:
    seconds: list[float] = []
    settings = f"init_from=null steps={STEP_COUNT} log_every={STEP_COUNT} eval.every=0 preview_every=0".split()

    def run() -> None:
        with tempfile.TemporaryDirectory() as directory:
            command = [sys.executable, Path(__file__).parents[1] / "train.py", "demo", *settings, f"out={directory}"]
            subprocess.run(command, env=os.environ | environment, check=True, capture_output=True)
            seconds.append(json.loads(Path(directory, "metrics.jsonl").read_text())["seconds"] / STEP_COUNT)

    return Contender(name, run, 32, reported=seconds)
