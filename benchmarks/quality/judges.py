"""Two judges that no loss ever sees: a small classifier trained on the data, and a random network."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_model, save_model
from torch import Tensor, nn
from torch_fidelity import metric_fid

from benchmarks.quality.data import SIDE
from scm.data import sources
from scm.data.dataset import DataSettings
from scm.evaluation import features
from scm.evaluation.metrics import statistics
from scm.evaluation.scores import Scorer
from scm.runtime.randomness import seeded

CPU = torch.device("cpu")
SAMPLES = 4096
WIDTHS = 32, 64, 64, 96
CLASSIFIER_STEPS = 2000


class Judges:
    """Frechet distances to the data, of which the first `SAMPLES` are set aside to show what real images score."""

    def __init__(self, source: str, weights: Path) -> None:
        data = sources.load(DataSettings(source, SIDE, labels=True))
        order = np.random.RandomState(0).permutation(len(data))
        images = torch.from_numpy(data.values[order]) / 127.5 - 1
        labels = torch.from_numpy(data.labels[order]).long()
        self.real, others = images[:SAMPLES], images[SAMPLES:]
        net = classifier(others, labels[SAMPLES:], weights)
        with torch.no_grad():
            self.accuracy = float((net(self.real).argmax(1) == labels[:SAMPLES]).float().mean())
        random = features.load("random", None, CPU)
        networks = {
            "classifier": replace(random, name="classifier", extract=lambda x: (net[:-1](x),)),
            "random": random,
        }
        self.scorers = {name: Scorer(data, network, ["fd"], CPU) for name, network in networks.items()}
        self.references = self._statistics(others)

    def _statistics(self, images: Tensor) -> dict[str, dict[str, np.ndarray]]:
        found = {}
        for name, scorer in self.scorers.items():
            found[name] = {key: x.numpy() for key, x in statistics(scorer.extract(images)[0], CPU).items()}
        return found

    def distances(self, images: Tensor) -> dict[str, float]:
        if not images.isfinite().all():
            return dict.fromkeys(self.scorers, np.inf)
        found = {}
        for name, ours in self._statistics(images).items():
            (found[name],) = metric_fid.fid_statistics_to_metric(ours, self.references[name], False).values()
        return found


def classifier(images: Tensor, labels: Tensor, weights: Path) -> nn.Sequential:
    with seeded(CPU, "classifier"):
        layers: list[nn.Module] = []
        for inputs, outputs, stride in zip((images.shape[1], *WIDTHS), WIDTHS, (1, 2, 2, 1)):
            layers += [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
        net = nn.Sequential(
            *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTHS[-1], int(labels.max()) + 1)
        )
        if weights.exists():
            load_model(net, weights)
            return net.eval()
        optimizer = torch.optim.Adam(net.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, CLASSIFIER_STEPS)
        for rows in torch.randint(len(images), (CLASSIFIER_STEPS, 64)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(images[rows]), labels[rows]).backward()
            optimizer.step()
            schedule.step()
    save_model(net, str(weights))
    return net.eval()
