"""The networks whose features are compared. Each takes images in [-1, 1], or float data."""

import hashlib
import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from scm.data.form import Form, to_bytes
from scm.errors import explained, optional, require, unknown
from scm.evaluation.reference_statistics import ReferenceStatistics
from scm.runtime.files import file_digest
from scm.runtime.randomness import forked

NAMES = ("inception", "dinov2", "random", "raw")
DINOV2 = "facebook/dinov2-small"
STANDARD_INCEPTION = "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2"  # the SHA-256 of its weights
MOST_RAW_VALUES = 4096
INCEPTION_DIMENSION = 2048


@dataclass(frozen=True)
class Features:
    name: str  # as a protocol states it
    extract: Callable[[Tensor], tuple[Tensor, ...]]  # the features and, where there are any, class logits
    batch: int = 64


def load(name: str, weights: str | None, device: torch.device) -> Features:
    if name not in NAMES:
        raise unknown("feature network", name, NAMES)
    require(weights is None or name in NAMES[:2], f"the features '{name}' take no weights")
    if name == "raw":
        return Features("raw", lambda x: (x.flatten(1),), 8192)
    if name == "random":
        return Features("random", _RandomNetwork(), 256)
    advice = "give a local copy as --weights or eval.weights=FILE, or use --features or eval.features=random"
    with explained(f"cannot load the weights of {name} ({advice})"), forked(torch.device("cpu")):
        local = Path(weights).expanduser() if weights else None
        return _inception(local, device) if name == "inception" else _dinov2(local, device)


def chosen(
    name: str | None,
    weights: str | None,
    form: Form,
    device: torch.device,
    statistics: ReferenceStatistics | None = None,
    prefer_inception: bool = False,
) -> Features:
    """If nothing implies a name: Inception for images with `prefer_inception`, else features that need no download."""
    name = resolve_name(name, weights, statistics)
    name = name or ("inception" if prefer_inception and form.pictures else offline(form))
    check(name, form)
    check_statistics(name, weights, statistics)
    return load(name, weights, device)


def resolve_name(name: str | None, weights: str | None, statistics: ReferenceStatistics | None) -> str | None:
    """The feature network that was named, or else the one that `statistics` or `weights` imply."""
    if name and name != "auto":
        return name
    if statistics and statistics.features:
        return next((known for known in NAMES if known in statistics.features), statistics.features)
    needs_inception = statistics and not statistics.has_images and len(statistics.mu) == INCEPTION_DIMENSION
    return "inception" if weights or needs_inception else None


def check_statistics(name: str, weights: str | None, statistics: ReferenceStatistics | None) -> None:
    """Reject statistics that cannot be Inception's before its weights are downloaded. `Scorer` checks the rest."""
    if name == "inception" and not weights and statistics and not statistics.has_images:
        mismatch = statistics.find_mismatch(INCEPTION_DIMENSION, name, statistics.shape or ())
        require(not mismatch, str(mismatch))


def check(name: str, form: Form) -> None:
    """Refuse features that make no sense for this data."""
    require(name not in NAMES[:2] or form.pictures, f"the features '{name}' need images, not float data")
    require(name != "random" or len(form.shape) == 3, "the features 'random' need images; vectors take 'raw'")
    small = np.prod(form.shape) <= MOST_RAW_VALUES and not form.vae
    require(name != "raw" or small, f"the features 'raw' are for samples of up to {MOST_RAW_VALUES} values")


def offline(form: Form) -> str:
    """The features that suit this data and need no download."""
    return "random" if len(form.shape) == 3 else "raw"


def _inception(weights: Path | None, device: torch.device) -> Features:
    from torch_fidelity import FeatureExtractorInceptionV3

    name = "inception"
    checked = None
    if weights:
        checked = io.BytesIO(weights.read_bytes())
        content = hashlib.sha256(checked.getvalue()).hexdigest()
        if content != STANDARD_INCEPTION:
            # torch-fidelity would unpickle the file freely, so it gets a copy that holds tensors alone.
            tensors = torch.load(checked, "cpu", weights_only=True)
            torch.save(tensors, checked := io.BytesIO())
            checked.seek(0)
            name = f"inception, weights {content[:16]}"
    net = FeatureExtractorInceptionV3("inception-v3-compat", ["2048", "logits_unbiased"], checked, verbose=False)
    net.to(device, memory_format=torch.channels_last)
    return Features(name, lambda x: net(to_bytes(x).expand(-1, 3, -1, -1)), 16 if device.type == "cpu" else 256)


def _dinov2(weights: Path | None, device: torch.device) -> Features:
    transformers = optional("transformers", "dinov2")
    transformers.logging.disable_progress_bar()
    net = transformers.Dinov2Model.from_pretrained(weights or DINOV2, use_safetensors=True).to(device).eval()
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], device=device)[..., None, None]

    def extract(x: Tensor) -> tuple[Tensor, ...]:
        x = functional.interpolate(to_bytes(x) / 255, 224, mode="bicubic", antialias=True)
        return (net((x.clamp(0, 1) - mean) / std).pooler_output,)

    name = f"dinov2, weights {file_digest(weights / 'model.safetensors')}" if weights else DINOV2
    return Features(name, extract, 16 if device.type == "cpu" else 256)


class _RandomNetwork:
    """Three fixed random convolutions. The features are the mean response of every channel of each."""

    def __init__(self) -> None:
        self.weights: list[Tensor] = []

    def __call__(self, x: Tensor) -> tuple[Tensor, ...]:
        if not self.weights:
            rng = np.random.RandomState(0)  # whose stream never changes between versions
            for inputs, outputs in (x.shape[1], 32), (32, 64), (64, 128):
                drawn = rng.randn(outputs, inputs, 3, 3) * np.sqrt(2 / (9 * inputs))
                drawn[::2] -= drawn[::2].mean((2, 3), keepdims=True)  # half see edges and noise alone
                self.weights.append(torch.tensor(drawn, dtype=torch.float32, device=x.device))
        if min(x.shape[2:]) > 64:
            x = functional.interpolate(x, 64, mode="bilinear", antialias=True)
        x = x.contiguous(memory_format=torch.channels_last)
        means = []
        for layer, weight in enumerate(self.weights):
            x = functional.conv2d(x, weight, stride=2 if layer else 1, padding=1).relu_()
            means.append(x.mean((2, 3)))
        return (30 * torch.cat(means, dim=1),)
