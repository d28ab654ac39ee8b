"""Distil your flow-matching model into a 2-step one: python examples/distil_flow.py"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

import scm


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        hidden = [layer for width in (3, 64, 64) for layer in (nn.Linear(width, 64), nn.SiLU())]
        self.layers = nn.Sequential(*hidden, nn.Linear(64, 2))

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        return self.layers(torch.cat([x, time[:, None]], dim=1))


def data(n: int) -> Tensor:
    angles = 2 * torch.pi * torch.rand(n, 1)
    return 0.7 * torch.cat([angles.cos(), angles.sin()], dim=1) + 0.02 * torch.randn(n, 2)


def fit(module: nn.Module, loss: Callable[[Tensor, int], Tensor], steps: int) -> None:
    optimizer = torch.optim.Adam(module.parameters(), lr=5e-3, betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for step in range(steps):
        loss(data(512), step).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def flow_loss(x0: Tensor, step: int) -> Tensor:
    u, eps = torch.rand(len(x0)), torch.randn_like(x0)
    return (flow(x0.lerp(eps, u[:, None]), u) - (eps - x0)).square().mean()


torch.manual_seed(0)
flow = Net()  # stands in for the model that you have: x = (1 - u) x0 + u eps, and it predicts eps - x0
fit(flow, flow_loss, 4000)

teacher, net = scm.wrap(flow, "flow", shape=(2,)), Net()
objective = scm.ConsistencyLoss(net, teacher=teacher, steps=3000)
fit(objective, lambda x0, step: objective(x0, step=step).loss, 3000)
student = scm.wrap(net, "consistency", shape=(2,))

for name, model, steps in ("teacher", teacher, 32), ("teacher", teacher, 2), ("student", student, 2):
    radii = model.sample(2000, steps).norm(dim=1)
    print(f"The {name} in {steps} steps has the radius {radii.mean():.3f} +- {radii.std():.3f}")
