"""A run whose state is spread over its processes. Each process must come to all that touches its weights."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from scm.models import storage
from scm.models.model import Model
from scm.runtime import processes
from scm.tangent import blocks


def placed[M: nn.Module](module: M, device: torch.device, shard: bool) -> M:
    """On the device. Sharded, it goes there a block at a time, and a process keeps only its part."""
    return (blocks.blockwise(module, shard=True) if shard else module).to(device)


def on_first(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Whole for the first process, and nothing for the others. What was sharded comes to the CPU, one at a time."""
    found = {}
    for name, x in tensors.items():
        whole = processes.whole(x.detach())
        if not processes.rank():
            found[name] = whole.cpu() if processes.is_sharded(x) else whole
    return found


def save(model: Model, folder: Path) -> None:
    """The first process writes it."""
    weights = on_first(model.net.state_dict())
    if not processes.rank():
        storage.write(folder, weights, model.info, model.vae)
