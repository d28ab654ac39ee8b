"""What each process of `test_processes.py` runs."""

import json
import math
import sys
from contextlib import nullcontext
from pathlib import Path

import torch
from simulation import simulated_cuda

import scm
from scm.optimizing import muon
from scm.runtime import processes
from scm.training.step import Trainer

runs, model = json.loads(sys.argv[1]), sys.argv[2]
step, replays = Trainer.step, []


def spoiled(trainer, number):
    """In two runs, the second process alone meets a NaN."""
    good = trainer.feed.spread
    if trainer.config.out in ("spoiled", "half") and number == 2 and processes.rank() == 1:
        trainer.feed.spread = math.nan
    step(trainer, number)
    trainer.feed.spread = good
    replays.extend([number] if trainer.decision.replay else [])
    if trainer.config.out == "half":
        Path(f"scale-{processes.rank()}.txt").write_text(str(float(trainer.loss_scale)))


Trainer.step = spoiled
for overrides in runs:
    scm.train("toy", overrides)
muon.choose_precision = lambda *_: "fp32"  # as in the run on a CPU that this one is compared with
with nullcontext() if torch.cuda.is_available() else simulated_cuda():
    scm.train("toy", runs[0] | {"objective.name": "vsd", "cuda_graph": True, "out": "replayed"})
Path(f"replayed-{processes.rank()}.txt").write_text(f"{len(replays)} replays")
loaded = scm.load(model)
made = loaded.sample(21, batch=4), scm.evaluate(loaded, n=40, features="random", batch=7)
torch.save(made, f"made-{processes.rank()}.pt")
processes.finish()
