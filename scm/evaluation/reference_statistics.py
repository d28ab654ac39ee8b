"""Reference statistics: an `.npz` with the mean `mu` and the covariance `sigma` of a data set's features."""

import hashlib
import json
import os
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from scm.data.form import Form
from scm.errors import UserError, explained, require
from scm.runtime.files import MARK, check_replaceable, replacing
from scm.runtime.settings import parse, plain

IMAGES_KEY = "arr_0"  # in ADM's reference batches, beside the statistics of the full data set
METADATA_KEY = "scm_metadata"
FEATURE_METRICS = "kid", "pr"  # which need each real sample's features
SYMMETRY_TOLERANCE = 1e-3  # relative to the largest entry of sigma
CONVERT_PICKLE = "import numpy, pickle, sys; numpy.savez('ref.npz', **pickle.load(open(sys.argv[1], 'rb'))['fid'])"


@dataclass(frozen=True)
class ReferenceStatistics:
    """Only files that scm wrote have `features`, `count` and `form`."""

    path: Path
    mu: Tensor  # D, in fp64
    sigma: Tensor  # D x D, in fp64
    digest: str  # of the data if the file records it, else of `mu` and `sigma`
    has_images: bool = False
    features: str | None = None  # the feature network, as a protocol names it
    count: int | None = None
    form: Form | None = None
    shape: tuple[int, ...] | None = None  # of one sample, from `form` or from the file's images

    def find_mismatch(self, dimension: int, features: str, shape: tuple[int, ...]) -> str | None:
        """Why these statistics do not apply to the features of samples of `shape`."""
        if self.features not in (None, features):
            advice = "give the --features and --weights (eval.features, eval.weights) that it was written with"
            return f"{self.path} has statistics of the features '{self.features}', not of '{features}': {advice}"
        if len(self.mu) != dimension:
            advice = "give its feature network as --features (eval.features)"
            return f"{self.path} has statistics of {len(self.mu)} features, and '{features}' has {dimension}: {advice}"
        if self.shape and self.shape != shape:
            return f"{self.path} has statistics of samples of shape {self.shape}, and these have shape {shape}"
        return None

    def check_options(self, metrics: Sequence[str], reference_count: int | None) -> None:
        """Reject the options that need real samples, if the file has none."""
        if self.has_images:
            return
        for metric in FEATURE_METRICS:
            problem = f"the metric '{metric}' needs real samples, and {self.path} has only mu and sigma"
            require(metric not in metrics, f"{problem}: compare with the samples themselves, or leave it out")
        problem = f"--reference-count (eval.reference_count) has no effect with the statistics in {self.path}"
        require(reference_count is None, f"{problem}: leave it out")


def has_real_samples(statistics: ReferenceStatistics | None) -> bool:
    """Whether a source has samples to embed, given what `read_statistics` returned for it."""
    return not statistics or statistics.has_images


def read_statistics(source: str | os.PathLike[str] | None) -> ReferenceStatistics | None:
    """Return None if `source` is not a statistics file."""
    path = Path(source or "").expanduser()
    if not path.is_file():
        return None
    if path.suffix.lower() == ".pkl":
        advice = f'if you trust it, convert EDM2\'s statistics to ref.npz with: python -c "{CONVERT_PICKLE}" FILE'
        raise UserError(f"{path} is a pickle, which can run code: {advice}")
    if path.suffix.lower() != ".npz":
        return None
    with explained(f"cannot read {path}", KeyError, TypeError), np.load(path) as arrays:
        if "mu" not in arrays or "sigma" not in arrays:
            is_incomplete = set(arrays) - {METADATA_KEY} in ({"mu"}, {"sigma"})
            require(not is_incomplete, f"{path} has the arrays {list(arrays)}: statistics need both mu and sigma")
            return None
        mu, sigma = _validate_moments(path, arrays["mu"], arrays["sigma"])
        if METADATA_KEY in arrays:
            metadata = json.loads(str(arrays[METADATA_KEY]))
            form = parse(Form, metadata.pop("form"), "form.")
            return ReferenceStatistics(path, mu, sigma, form=form, shape=form.shape, **metadata)
        digest = hashlib.sha256(mu.numpy().tobytes() + sigma.numpy().tobytes()).hexdigest()[:16]
        if IMAGES_KEY in arrays:
            return ReferenceStatistics(path, mu, sigma, digest, has_images=True, shape=_read_image_shape(arrays.zip))
        return ReferenceStatistics(path, mu, sigma, digest)


def _validate_moments(path: Path, mu: np.ndarray, sigma: np.ndarray) -> tuple[Tensor, Tensor]:
    is_valid = mu.ndim == 1 and mu.size and sigma.shape == mu.shape * 2
    require(is_valid, f"{path} has mu of shape {mu.shape} and sigma of shape {sigma.shape}, not (D,) and (D, D)")
    for name, values in ("mu", mu), ("sigma", sigma):
        require(values.dtype.kind in "fiu", f"{name} in {path} has dtype {values.dtype}, not real numbers")
        require(np.isfinite(values).all(), f"{name} in {path} has values that are not finite")
    mu, sigma = mu.astype(np.float64), sigma.astype(np.float64)
    tolerance = SYMMETRY_TOLERANCE * abs(sigma).max()
    is_covariance = abs(sigma - sigma.T).max() <= tolerance and sigma.diagonal().min() >= -tolerance
    require(is_covariance, f"sigma in {path} is not a covariance matrix: it is asymmetric, or has a negative variance")
    return torch.from_numpy(mu), torch.from_numpy(sigma)


def _read_image_shape(archive: zipfile.ZipFile) -> tuple[int, ...]:
    """C x H x W, from the header of an N x H x W x C array that may take gigabytes."""
    with archive.open(f"{IMAGES_KEY}.npy") as file:
        np.lib.format.read_magic(file)
        shape, _, _ = np.lib.format.read_array_header_1_0(file)
    return (shape[-1], *shape[1:-1])


def check_statistics_output(output: str | os.PathLike[str] | None, data: str | None) -> None:
    """The statistics of `data` may replace only a statistics file that scm wrote."""
    if output is None:
        return
    path = Path(output).expanduser()
    require(path.suffix.lower() == ".npz", f"--save-statistics must end in .npz, and is {path}")
    require(not read_statistics(data), f"--save-statistics needs samples as --data, and {data} has statistics already")
    check_replaceable(path, "--save-statistics")
    is_replaceable = not path.exists() or read_statistics(path)  # `scm sample` marks its files too
    require(is_replaceable, f"{path} exists, and has no statistics: move it, or choose another --save-statistics")


def write_statistics(statistics: ReferenceStatistics) -> None:
    """Other tools read `mu` and `sigma`, and ignore the metadata."""
    metadata = {name: plain(getattr(statistics, name)) for name in ("features", "count", "digest", "form")}
    with replacing(statistics.path) as temporary_path:
        with temporary_path.open("wb") as file:
            np.savez(file, mu=statistics.mu.numpy(), sigma=statistics.sigma.numpy(), scm_metadata=json.dumps(metadata))
        with zipfile.ZipFile(temporary_path, "a") as archive:
            archive.comment = MARK.encode()
