"""Scores against data or its statistics, each with the protocol that gave it and with what real samples score."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from scm.data.dataset import Dataset
from scm.data.form import Form, to_bytes
from scm.errors import require, unknown
from scm.evaluation import features as networks
from scm.evaluation.metrics import Moments, compare, statistics
from scm.evaluation.reference_statistics import FEATURE_METRICS, ReferenceStatistics, has_real_samples, write_statistics
from scm.models.model import Model
from scm.models.sampler import Job, chunks
from scm.models.standing import Score
from scm.runtime import processes
from scm.runtime.console import progress, say
from scm.runtime.files import cache_folder, digest, replacing
from scm.runtime.hardware import arithmetic
from scm.runtime.randomness import send

METRICS = ("fd", "kid", "is", "pr")
FEWEST = 8  # samples on either side
MOST_REFERENCES = 50_000  # whose features are kept for KID, precision and recall; the statistics take all
CLASSIFIER_SAMPLES = 2048  # real samples that the label classifier gets, if statistics are the reference
OUTPUTS = "features", "logits"
CACHE_VERSION = 2
SLOW_EMBEDDING_SECONDS = 60  # from which the estimated time is printed


def check_sample_count(n: int) -> None:
    require(n >= FEWEST, f"a score needs at least {FEWEST} samples, not {n}")


class Scorer:
    """Compares samples with one data set, whose features it caches by their content.

    It embeds a random `reference_count` of the data, or all. With `file_statistics`, the Frechet distance is to those.
    If their file has no images, `data` only supplies conditions and samples to inspect, and may be empty.
    """

    def __init__(
        self,
        data: Dataset,
        network: networks.Features,
        metrics: Sequence[str],
        device: torch.device,
        reference_count: int | None = None,
        file_statistics: ReferenceStatistics | None = None,
    ) -> None:
        self.data = data.images or data
        self.network = network
        self.device = device
        self.home = device if processes.count() == 1 else torch.device("cpu")  # of features, which processes exchange
        self.form = self.data.form  # whose mean and std normalize float data
        self.has_real_samples = has_real_samples(file_statistics)
        self.metrics = self._select_metrics(metrics)
        is_valid = reference_count is None or reference_count >= FEWEST
        require(is_valid, f"--reference-count must be at least {FEWEST}, not {reference_count}")
        if self.has_real_samples:
            require(len(data) >= FEWEST, f"a score needs at least {FEWEST} real samples, not {len(data)}")
        self.embedded_count = min(
            len(data), (reference_count or len(data)) if self.has_real_samples else CLASSIFIER_SAMPLES
        )
        self.file_statistics: ReferenceStatistics | None = None
        if file_statistics:
            file_statistics.check_options(metrics, reference_count)
            self._adopt_statistics(file_statistics)
        normalization = self.form.mean, self.form.std, self.form.sigma_data, self.form.layout
        self.data_key = CACHE_VERSION, self.data.digest, network.name, *normalization, self.embedded_count
        self.key = self.data_key, self.describe_reference()
        self._reference: dict[str, Tensor] = {}
        self._real: dict[int, Score] = {}

    def _select_metrics(self, metrics: Sequence[str]) -> Sequence[str]:
        possible = [metric for metric in METRICS if metric != "is" or self.network.name.startswith("inception")]
        if "all" in metrics:
            return [metric for metric in possible if self.has_real_samples or metric not in FEATURE_METRICS]
        for metric in metrics:
            if metric not in METRICS:
                raise unknown("metric", metric, METRICS)
            require(metric in possible, "the metric 'is' needs inception")
        return metrics

    def _adopt_statistics(self, candidate: ReferenceStatistics) -> None:
        """Statistics that do not match are an error, unless their file has images to embed instead."""
        shape = self.form.shape
        dimension = self.extract(self.form.arranged(torch.zeros(1, *shape)))[0].shape[1]
        if mismatch := candidate.find_mismatch(dimension, self.network.name, shape):
            require(candidate.has_images, mismatch)
            return say(
                f"The images in {candidate.path} are the reference: its mu and sigma are of other features or sizes."
            )
        self.file_statistics = candidate
        self.form = candidate.form or replace(self.form, wide=False)
        if not candidate.features:
            assumed = f"'{self.network.name}' on samples of {self.form.description}"
            say(f"{candidate.path} does not record its feature network, which is assumed to be {assumed}.")

    def describe_reference(self) -> dict[str, Any]:
        """Its part of a protocol. `references` is None if a statistics file does not record its count."""
        if file := self.file_statistics:
            return {"references": file.count, "data": file.digest, "statistics": file.path.name}
        return {"references": self.embedded_count, "data": self.data.digest}

    def log_workload(self, generated_count: int) -> None:
        real_count = self.embedded_count if self.has_real_samples and not self._is_cached() else 0
        say(f"Embedding {generated_count:,} generated and {real_count:,} real samples with '{self.network.name}'.")

    def save_statistics(self, output: str | Path) -> None:
        """Write the statistics of the embedded real samples."""
        path = Path(output).expanduser()
        reference = self.reference()
        form = self.form
        form = Form(form.shape, form.sigma_data, mean=form.mean, std=form.std, layout=form.layout, wide=form.wide)
        metadata: dict[str, Any] = {"features": self.network.name, "count": self.embedded_count, "form": form}
        if processes.rank() == 0:
            write_statistics(
                ReferenceStatistics(path, reference["mu"], reference["sigma"], self.data.digest, **metadata)
            )
        say(f"Wrote {path}: the statistics of {self.embedded_count:,} samples of {form.description}")

    @torch.no_grad()
    def extract(self, samples: Tensor) -> list[Tensor]:
        form = self.form
        if form.wide or samples.dtype == torch.float64:  # centred while it has its digits, which moves no distance
            offset, _ = form.statistics(torch.device("cpu"), torch.float64)
            samples = form.arranged(form.channels_first(samples.cpu().double()) - (offset if form.wide else 0)).float()
        x = send(samples, self.device)
        if form.pictures:
            x = to_bytes(x) / 127.5 - 1  # as a saved picture has it
        elif self.network.name != "raw":
            offset, spread = form.statistics(self.device)
            x = (form.channels_first(x) - (0 if form.wide else offset)) / spread
        with arithmetic("fp32", self.device):
            parts = [self.network.extract(part) for part in x.split(self.network.batch)]
        return [torch.cat(outputs).float().to(self.home) for outputs in zip(*parts)]

    def _get_cache_path(self) -> Path:
        return cache_folder("features") / f"{digest(*self.data_key)}.safetensors"

    def _is_cached(self) -> bool:
        return all(processes.gather(self._get_cache_path().exists()))

    def reference(self) -> dict[str, Tensor]:
        """The statistics of the embedded real samples, and the features of the first rows in `order`."""
        if not self._reference and self._is_cached():
            self._reference = safetensors.torch.load_file(self._get_cache_path())
        if not self._reference:
            say(f"Embedding {self.embedded_count:,} of the {len(self.data):,} real samples, for the feature cache.")
            self._log_embedding_time()
            self._reference = self._embed_dataset(
                self.data, self.embedded_count, MOST_REFERENCES, "Features of the data"
            )
            with replacing(self._get_cache_path()) as partial:
                safetensors.torch.save_file(self._reference, partial)
        return self._reference

    def _log_embedding_time(self) -> None:
        batch_count = self.embedded_count / self.network.batch / processes.count()
        if batch_count < 16:  # timing would add over an eighth to the work
            return
        samples = self.data.samples(np.arange(self.network.batch))
        for _ in range(2):  # the first pass includes the device's warm-up
            start = time.perf_counter()
            self.extract(samples)[0].cpu()
            seconds = (time.perf_counter() - start) * batch_count
            if seconds < SLOW_EMBEDDING_SECONDS:
                return
        advice = "--reference-count N (eval.reference_count in a run) embeds a subset"
        say(f"This takes about {timedelta(seconds=round(seconds))}; {advice}.")

    def order(self) -> np.ndarray:
        """The data's rows, so that any first part is a fair sample."""
        return _shuffle_rows(self.data)

    def _embed_dataset(self, dataset: Dataset, count: int, kept_count: int, title: str) -> dict[str, Tensor]:
        batches = np.array_split(_shuffle_rows(dataset)[:count], -(-count // self.network.batch))
        return self._embed_batches(dataset.samples, batches, kept_count, title)[0]

    def _embed_batches(
        self, get_samples: Callable[[Any], Tensor], batches: Sequence[Any], kept_count: int, title: str
    ) -> tuple[dict[str, Tensor], bool]:
        """Return the statistics with the outputs of the first `kept_count` samples, and whether all were finite."""

        def embed_batch(rows: Any) -> tuple[Tensor, list[Tensor]]:
            samples = get_samples(rows)
            return samples.isfinite().all().to(self.home), self.extract(samples)

        moments = Moments(self.device)
        kept = []
        all_finite = torch.ones((), dtype=torch.bool, device=self.home)
        with progress(title, sum(map(len, batches))) as advance:
            for is_finite, outputs in processes.share_out(embed_batch, batches):
                if moments.count < kept_count:
                    kept.append([output.cpu() for output in outputs])
                moments.add(outputs[0])
                all_finite &= is_finite
                advance(len(outputs[0]))
        return moments.statistics() | {name: x[:kept_count] for name, x in _joined(kept).items()}, bool(all_finite)

    def real(self, n: int) -> Score:
        """What `n` real samples score against the others: no model can expect less.

        Between samples of one distribution, of sizes a and b, a Frechet distance goes as 1/a + 1/b. So it is scaled
        from the sizes that the data can give to those of a model's score. That gives too little for tiny data, so a
        verdict against a model goes by the unscaled one.
        """
        if n not in self._real:
            reference = self.reference()
            count = min(n, len(reference["features"]) // 2)
            ours = {name: reference[name][:count] for name in OUTPUTS if name in reference}
            others = reference["features"][count:]
            theirs = statistics(others, self.device) | {"features": others}
            values = compare(ours | statistics(ours["features"], self.device), count, theirs, self.metrics)
            scale = (1 / n + 1 / self.embedded_count) / (1 / count + 1 / len(others))
            values |= {key: scale * values[key] for key in ("fd", "fd_error")} | {"fd_unscaled": values["fd"]}
            self._real[n] = values | {"samples": count, "variance": float(reference["sigma"].trace())}
        return dict(self._real[n])

    def score(
        self,
        model: Model,
        n: int,
        steps: int | None = None,
        seed: int = 0,
        *,
        batch: int | None = None,
        watch: Callable[[range, Tensor], None] | None = None,
        **options: Any,
    ) -> Score:
        """`options` are those of `Job`. `watch` sees each batch that this process makes."""
        check_sample_count(n)
        sample = Job(model, n, steps, seed, **options)
        model = sample.model
        reference = self._get_comparison_target()

        def generate_samples(rows: range) -> Tensor:
            samples = sample(rows)
            if watch:
                watch(rows, samples)
            return samples

        outputs, all_finite = self._embed_batches(
            generate_samples, chunks(model, n, batch), self._count_kept(n), "Scoring"
        )
        times = options.get("times") or model.times(steps)
        protocol = {
            "steps": len(times),
            "sampler": options.get("solver") or model.usual_solver or model.info.sampler.method,
            "times": None if model.info.sampler.is_velocity else [round(t, 4) for t in times],
            "guidance": sample.guidance,
            "seed": seed,
            "precision": model.precision(options.get("precision", "auto")),
        }
        if model.info.form.shares and options.get("label") is None:
            protocol["shares"] = digest(model.info.form.shares)
        return self._make_score(outputs if all_finite else None, n, reference, protocol)

    def score_dataset(self, samples: Dataset, n: int) -> Score:
        """Score a random `n` of another generator's samples."""
        reference = self._get_comparison_target()
        outputs = self._embed_dataset(samples, n, self._count_kept(n), "Scoring")
        return self._make_score(outputs, n, reference, {"steps": None, "sample_data": samples.digest})

    def _count_kept(self, n: int) -> int:
        return 0 if set(self.metrics) == {"fd"} else n

    def _get_comparison_target(self) -> dict[str, Tensor]:
        target = self.reference() if self.has_real_samples else {}
        if self.file_statistics:
            return target | {"mu": self.file_statistics.mu, "sigma": self.file_statistics.sigma}
        return target

    def _make_score(
        self, outputs: dict[str, Tensor] | None, n: int, reference: dict[str, Tensor], sampling: dict[str, Any]
    ) -> Score:
        """`outputs` is None if a sample was not finite. `sampling` is the samples' part of the protocol."""
        values: Score = {"fd": None}
        if outputs:
            values |= compare(outputs, n, reference, self.metrics)
            variance = float(reference["sigma"].trace())
            values["variety"] = float(outputs["sigma"].trace()) / variance if variance else None
        if self.network.name == "inception":  # only the standard network's distance is an FID
            values["fid"] = values["fd"]
        if self.has_real_samples:
            values["real"] = self.real(n)
        protocol = {"features": self.network.name, "samples": n, **self.describe_reference(), **sampling}
        return {"steps": sampling["steps"], **values, "protocol": protocol}


def _shuffle_rows(dataset: Dataset) -> np.ndarray:
    return np.random.RandomState(0).permutation(len(dataset))


def _joined(batches: list[list[Tensor]]) -> dict[str, Tensor]:
    return {name: torch.cat(parts) for name, parts in zip(OUTPUTS, zip(*batches))}
