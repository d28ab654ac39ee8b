"""A run's snapshots: two averages of its weights at some steps, in half precision, from which others can be made."""

import json
import math
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import safetensors.torch
import torch
from safetensors import safe_open
from torch import Tensor

from scm.errors import explained
from scm.optimizing.profiles import Profile, exponent, shares
from scm.runtime.files import replacing

DISK_SHARE = 0.02  # of the free space, that a run's snapshots may take


class Snapshots:
    def __init__(self, run: Path, last: float = math.inf) -> None:
        """It knows of none after the step `last`."""
        self.folder = run / "snapshots"
        self.last = last

    def files(self) -> dict[int, Path]:
        """By their step, the earliest first."""
        paths = sorted(self.folder.glob(f"{'[0-9]' * 9}.safetensors"))
        return {int(path.stem): path for path in paths if int(path.stem) <= self.last}

    def add(self, step: int, averages: Mapping[Profile, Mapping[str, Tensor]], most: int) -> None:
        """Where `most` or the disk leave no room, the one that is closest to its forerunner gives way."""
        tensors = {
            f"{index}/{name}": weight.to("cpu", torch.float16, memory_format=torch.contiguous_format, copy=True)
            for index, weights in enumerate(averages.values())
            for name, weight in weights.items()
        }
        size = sum(tensor.nbytes for tensor in tensors.values())
        files = {earlier: path for earlier, path in self.files().items() if earlier != step}
        free = shutil.disk_usage(self.folder.parent).free + size * len(files)
        room = min(most, int(DISK_SHARE * free / size))
        if not room:
            return
        with replacing(self.folder / f"{step:09d}.safetensors") as partial:
            safetensors.torch.save_file(tensors, partial, {"profiles": json.dumps(list(averages))})
        while len(files) >= room:
            gaps = {later: later - earlier for earlier, later in zip([0, *files], files)}
            files.pop(min(gaps, key=gaps.__getitem__)).unlink()

    def rewind(self, step: int) -> None:
        for later, path in self.files().items():
            if later > step:
                path.unlink()

    def average(self, sigma_rel: float) -> dict[str, Tensor]:
        """The trained weights that an average of this width would have had at the last snapshot."""
        places = dict(self._averages())
        total: dict[str, Tensor] = {}
        wanted = Profile(max(self.files()), exponent(sigma_rel))
        for share, place in zip(shares(list(places), wanted), places.values()):
            for name, weight in _weights(*place):
                total[name] = share * weight + total.get(name, 0)
        return total

    def at(self, step: int) -> dict[str, Tensor]:
        """The trained weights of the run's own average."""
        return dict(_weights(self.files()[step], "0/"))

    def _averages(self) -> Iterator[tuple[Profile, tuple[Path, str]]]:
        """Each one's profile, its file, and how its keys begin."""
        for path in self.files().values():
            with explained(f"cannot read {path}", LookupError, TypeError), safe_open(path, "pt") as file:
                profiles = json.loads(file.metadata()["profiles"])
            yield from ((Profile(*profile), (path, f"{index}/")) for index, profile in enumerate(profiles))


def _weights(path: Path, prefix: str) -> Iterator[tuple[str, Tensor]]:
    with explained(f"cannot read {path}"), safe_open(path, "pt") as file:
        for key in file.keys():  # noqa: SIM118
            if key.startswith(prefix):
                yield key.removeprefix(prefix), file.get_tensor(key).float()
