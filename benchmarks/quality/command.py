"""python -m benchmarks quality [--cifar10 PATH] [--held-out] [--rows FILE] [--same-steps] [--seeds 0 1 2]"""

import argparse
import json
from pathlib import Path

import torch

from benchmarks.quality import data, runs
from benchmarks.timing import DEVICE
from scm.runtime.hardware import tune_process


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks quality", description="Score recipes at one CPU time.")
    parser.add_argument("--cifar10", type=Path, help="a copy of CIFAR-10, which is left out without one")
    parser.add_argument("--held-out", action="store_true", help="take the data that no tuning may see, and no other")
    parser.add_argument("--rows", type=Path, default=runs.ROWS, help="overrides of `demo`, by name")
    parser.add_argument("--same-steps", action="store_true", help="keep each row's steps, whatever time they take")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--home", type=Path, default=Path("runs/quality"), help="the same command again resumes it")
    options = parser.parse_args(arguments)
    if DEVICE.type != "cpu":
        parser.error("it goes by a CPU's time: hide the GPU, as by CUDA_VISIBLE_DEVICES=")
    tune_process()
    torch.set_num_threads(1)
    options.home.mkdir(parents=True, exist_ok=True)
    sources = data.sources(options.home, options.cifar10, options.held_out)
    rows = runs.read_rows(options.rows)
    if not options.same_steps:
        base = next(iter(runs.read_rows(runs.ROWS).values()))
        rows = {name: runs.paced(row, base, options.home) for name, row in rows.items()}
    found = []
    for result in runs.results(rows, sources, options.seeds, options.home):
        print(json.dumps(result), flush=True)
        found.append(result)
    print(runs.table(found))
