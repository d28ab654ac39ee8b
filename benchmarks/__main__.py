"""python -m benchmarks [GROUP ...] [--sizes cifar10,demo] [--compiled] [--rounds 5] [--json FILE]"""

import argparse
import json
import os
import platform
import shutil
import sys
from functools import partial
from pathlib import Path

import torch

from benchmarks import commands, every_command, foreign, latency, steps, traffic
from benchmarks.quality import command as quality
from benchmarks.timing import DEVICE, HALF, race
from scm.runtime.hardware import tune_process

GROUPS = {"step": steps.training, "objectives": steps.objectives, "sampling": steps.samplers}
GROUPS |= {"attention": steps.attentions, "loop": commands.loops, "commands": every_command.races}
GROUPS |= {"interfaces": commands.interfaces, "loading": commands.loading, "times": commands.draws}
GROUPS |= {"large": commands.large_folders, "transformer": foreign.transformers, "pipelines": foreign.recipes}
GROUPS |= {"neighbours": commands.neighbours, "latency": latency.time_one_sample, "busy": latency.time_busy_machine}
GROUPS |= {"sharing": commands.shared_encoding, "dit": partial(foreign.transformers, make=foreign.dit)}
WITH_MEMORY = "step", "objectives", "sampling", "attention", "transformer", "dit"
COUNTS = {"traffic": traffic.rows, "whole": commands.whole_runs}  # which are no races
COLUMNS = {"seconds": ".3g", "spread": ".0%", "per_second": ",.1f", "ratio": ".2f", "share_of_product": ".0%"}
COLUMNS |= {"peak_mib": ",.0f"}

if sys.argv[1:2] == ["quality"]:  # it takes hours, so it runs only when it is named
    sys.exit(quality.main(sys.argv[2:]))

parser = argparse.ArgumentParser(description="Time scm beside a plain PyTorch baseline. `quality` scores the models.")
parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"{', '.join([*GROUPS, *COUNTS])}; all by default")
parser.add_argument("--sizes", default=",".join(steps.SIZES), help="of the groups step and sampling")
parser.add_argument("--compiled", action="store_true", help="add the steps under torch.compile")
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--json", type=Path, default=Path("benchmark.json"))
options = parser.parse_args()
if strange := {*options.groups} - {*GROUPS, *COUNTS} or {*options.sizes.split(",")} - {*steps.SIZES}:
    parser.error(f"unknown: {', '.join(strange)}")

tune_process()
os.environ["SCM_CACHE"] = str(commands.HOME / "cache")
name = torch.cuda.get_device_name() if steps.GPU else f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
machine = {"device": f"{DEVICE.type}, {name}", "threads": torch.get_num_threads(), "precision": HALF}
results = {"machine": machine | {"torch": torch.__version__}, "rows": []}
print(results["machine"])
for group in options.groups or [*GROUPS, *COUNTS]:
    if group in COUNTS:
        for row in COUNTS[group]():
            print(json.dumps(row), flush=True)
            results["rows"].append(row)
        options.json.write_text(json.dumps(results, indent=2) + "\n")
        continue
    for title, field in GROUPS[group](options.sizes.split(","), options.compiled):
        rows = race(title, field, options.rounds, memory=group in WITH_MEMORY)
        print(f"\n{title:<52}", *(f"{key:>10}" for key in COLUMNS))
        for row in rows:
            cells = ("" if row[key] is None else format(row[key], style) for key, style in COLUMNS.items())
            print(f"  {row['name']:<50}", *(f"{c:>{max(10, len(key))}}" for c, key in zip(cells, COLUMNS)), flush=True)
        results["rows"] += rows
        options.json.write_text(json.dumps(results, indent=2) + "\n")
        field.clear()
shutil.rmtree(commands.HOME)
