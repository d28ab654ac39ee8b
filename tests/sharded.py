"""A few steps with each block sharded. `test_processes.py` runs this in two processes, and compares it with one."""

import torch
from helpers import flat, make_net
from test_modules import Transformer, unet

import scm
from scm.optimizing.averages import Average, twin
from scm.optimizing.optimizer import Optimizer
from scm.optimizing.schedule import OptimizerSettings
from scm.runtime import processes
from scm.runtime.randomness import Draws

SMALL = {"width": 16, "multipliers": [1, 2], "blocks": 1}
CASES = {
    "ours": lambda: make_net(**SMALL),
    "ours, muon": lambda: make_net(**SMALL),
    "edm2, recomputed": lambda: make_net(**SMALL, name="edm2"),
    "diffusers": unet,
    "a user's, recomputed": lambda: Transformer().eval(),
}


def trained(name, shard):
    """How the weights and their average have moved, and the values of state that this process holds."""
    torch.manual_seed(0)
    net, x0 = CASES[name](), torch.randn(4, 3, 8, 8) / 2
    start = flat(net.parameters()).repeat(2)
    objective, kept = scm.ConsistencyLoss(net, warmup=0), twin(net)
    for module in objective, kept:
        scm.blockwise(module, shard=shard, recompute="recomputed" in name)
    settings = OptimizerSettings("muon" if "muon" in name else "adam", eps=1e-4, clip=0.5, weight_decay=0.1)
    optimizer, average = Optimizer(objective, settings), Average(kept, net)
    rows = slice(2 * processes.rank(), 2 * processes.rank() + 2) if shard else slice(None)
    for step in range(3):
        optimizer.zero_grad()
        objective(x0[rows], draws=Draws(0, step, 4, rows)).loss.backward()
        optimizer.measure_and_clip()
        optimizer.step({"": torch.tensor(1e-3)}, torch.zeros(()))
        average.update(torch.tensor(0.5))
    state = [*optimizer.weights, *optimizer.gradients, *optimizer.state().values(), *average.weights.values()]
    held = sum(processes.local(x).numel() for x in state)
    return flat(processes.whole(p) for p in (*net.parameters(), *kept.parameters())) - start, held


if __name__ == "__main__":
    processes.start()
    for name in CASES:
        found = trained(name, shard=True)
        if not processes.rank():
            torch.save(found, f"{name}.pt")
    processes.finish()
