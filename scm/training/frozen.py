"""A network's frozen weights. A checkpoint holds only their hashes, since every saved model has their values."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from safetensors import safe_open
from torch import Tensor, nn

from scm.errors import require
from scm.runtime import processes
from scm.runtime.files import weights_digest


class Frozen:
    def __init__(self, net: nn.Module) -> None:
        state = net.state_dict().keys()  # which leaves out what a pipeline holds
        frozen = {name: p for name, p in net.named_parameters() if not p.requires_grad}
        self.weights: dict[str, Tensor] = {name: p for name, p in frozen.items() if name in state}
        self.hashes = {name: _hash(weight) for name, weight in self.weights.items()}

    def unchanged(self) -> dict[str, str]:
        """The hashes of those that are as they began. One that the network has moved by itself is state."""
        return {name: known for name, known in self.hashes.items() if _hash(self.weights[name]) == known}

    def recover(self, hashes: Mapping[str, str], models: Iterable[Path]) -> None:
        """Give each weight the values that a checkpoint's `hashes` tell of: its own, or those in one of `models`."""
        lacking = {name for name in hashes.keys() & self.weights.keys() if self.hashes[name] != hashes[name]}
        for path in (model / "model.safetensors" for model in models):
            if not (lacking and path.is_file()):
                continue
            with safe_open(path, "pt") as file:
                for name in sorted(lacking & set(file.keys())):
                    if _hash(values := file.get_tensor(name)) == hashes[name]:
                        processes.put(values, self.weights[name].detach())
                        self.hashes[name] = hashes[name]
                        lacking.remove(name)
        advice = "restore the run's model/, or the model that it started from"
        require(not lacking, f"the run's frozen weights, such as {min(lacking, default='')}, are lost: {advice}")


def _hash(weight: Tensor) -> str:
    return weights_digest({"": processes.whole(weight)})
