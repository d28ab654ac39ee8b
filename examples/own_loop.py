"""Train your own network with sCT, in a loop of your own: python examples/own_loop.py"""

import torch
from torch import Tensor, nn

import scm


class Net(nn.Module):
    """F(x_t / sd, t). Any module will do, if it is smooth in t."""

    def __init__(self) -> None:
        super().__init__()
        hidden = [layer for width in (3, 64, 64) for layer in (nn.Linear(width, 64), nn.SiLU())]
        self.layers = nn.Sequential(*hidden, nn.Linear(64, 2))

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return self.layers(torch.cat([x, t[:, None]], dim=1))


def data(n: int) -> Tensor:
    """A circle. Data should have a spread of about sd = 0.5."""
    angles = 2 * torch.pi * torch.rand(n, 1)
    return 0.7 * torch.cat([angles.cos(), angles.sin()], dim=1) + 0.02 * torch.randn(n, 2)


torch.manual_seed(0)
steps, net = 3000, Net()
objective = scm.ConsistencyLoss(net, steps=steps)
optimizer = torch.optim.Adam(objective.parameters(), lr=5e-3, betas=(0.9, 0.99))
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
for step in range(steps):
    objective(data(512), step=step).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()

samples = scm.wrap(net, "consistency", shape=(2,)).sample(2000, steps=2)
radii = samples.norm(dim=1)
print(f"The samples have the radius {radii.mean():.3f} +- {radii.std():.3f}; the data has 0.700 +- 0.020")
