"""What each process of `test_sharding.py` runs: recipes with their overrides. It notes the state that it holds."""

import json
import sys
from pathlib import Path

import scm
from scm.runtime import processes
from scm.training.step import Trainer

step = Trainer.step


def noting(trainer, number):
    step(trainer, number)
    nets = [trainer.objective, trainer.averaged.net, *([trainer.teacher.net] if trainer.teacher else [])]
    state = [*trainer.state().values(), *trainer.optimizer.gradients]
    state += [weight for net in nets for weight in net.parameters()]
    held = sum(processes.local(x).numel() for x in state) / sum(x.numel() for x in state)
    Path(f"{trainer.config.out}-held-{processes.rank()}".replace("/", "-")).write_text(str(held))


Trainer.step = noting
for recipe, overrides in json.loads(sys.argv[1]):
    scm.train(recipe, overrides)
processes.finish()
