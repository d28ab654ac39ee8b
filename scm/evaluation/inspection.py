"""What no distance shows: whether a few samples are copies, and whether they follow their condition."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scm.evaluation import following, neighbours
from scm.evaluation.metrics import share_error
from scm.evaluation.scores import Scorer
from scm.evaluation.training_data import TrainingData
from scm.evaluation.verdicts import has_copies
from scm.models.model import Model
from scm.models.standing import Score
from scm.pipelines.text import distinct
from scm.reporting import plots
from scm.runtime.console import progress
from scm.runtime.randomness import in_seeded_order

MOST = 512  # samples
SHOWN = 12


@dataclass
class Look:
    """The samples of one model at one number of steps."""

    samples: Tensor  # the first few, to show
    thumbnails: Tensor
    values: Score
    nearest: Tensor | None = None  # rows of the training data, for each of `samples`


class Inspector:
    """Sample i of every model has the same noise, and the condition of the scorer's sample `rows[i]`."""

    def __init__(self, scorer: Scorer, training_data: TrainingData, n: int, seed: int) -> None:
        self.scorer = scorer
        self.data = scorer.data
        self.training = training = training_data.dataset
        self.training_problem = training_data.problem
        self.seed = seed
        same = self.data.digest == training.digest
        # A sample of a cond that it has trained on should be like that cond's own, so only a new one shows a copy.
        self.tells_copies = not (self.data.cond and same) or bool(len(training.held))
        self.pool = np.arange(len(self.data))
        if same and len(training.held):
            self.pool = training.held if self.data.cond else training.trained()
        # The data is empty if the reference is a statistics file and the training data is not available.
        self.rows = in_seeded_order(self.pool if len(self.pool) else np.arange(MOST), min(n, MOST), seed)
        self.shown = len(self.rows) if plots.suits(self.data.form) else min(SHOWN, len(self.rows))

    @property
    def conditional(self) -> bool:
        return bool(self.data.cond or self.data.captions) or self.data.labels is not None

    def look(self, model: Model, steps: int | None, whole: bool = True, **options: Any) -> Look:
        """`model` is conditioned on the data. Unless it is `whole`, only the samples to show are made."""
        rows = self.rows if whole else self.rows[: self.shown]
        form = model.info.form
        if model.examples:
            model = model.but(examples=replace(model.examples, index=model.examples.index[self.pool]))
        labelled = self.data.labels is not None and bool(form.classes)
        label = [form.classes[label] for label in self.data.labels[rows]] if labelled else None  # type: ignore[index]
        shown: list[Tensor] = []
        thumbnails = []
        features = []
        with progress("Inspecting", len(rows)) as advance:
            for batch in model.batches(len(rows), steps, self.seed, label=label, **options):
                shown.extend(batch[: self.shown - len(shown)])
                thumbnails.append(neighbours.thumbnails(batch, self.data.form))
                if whole and self.conditional and not self.data.cond:
                    features.append(self.scorer.extract(batch)[0].cpu())
                advance(len(batch))
        look = Look(torch.stack(shown), torch.cat(thumbnails), {})
        if whole and self.conditional and look.thumbnails.isfinite().all():
            look.values |= self._following(torch.cat(features) if features else look.thumbnails)
        return look

    def find_copies(self, looks: list[Look]) -> None:
        """In one pass over the training data. Where `copies` stays None, `copies_unchecked` gives the reason."""
        if not len(self.training):
            for look in looks:
                look.values["copies_unchecked"] = "the training data is not available"
            return
        found = neighbours.copies(
            [look.thumbnails for look in looks], self.training, self.data.form, self.scorer.device
        )
        for look, (share, nearest) in zip(looks, found):
            values: Score = {"copies": None}
            if not look.thumbnails.isfinite().all():
                problem: str | None = "the samples are not finite"
            elif share is None:
                problem = self.training_problem or "the training data has too few different samples"
            elif not self.tells_copies:
                problem = self.training_problem or "the run held out no cond (see data.holdout)"
            else:
                values = {"copies": share, "copies_error": share_error(share, len(self.rows))}
                problem = None if has_copies(values) else self.training_problem
            look.values |= {"copies": None, "copies_unchecked": problem} if problem else values
            if not (problem and self.training_problem):
                look.nearest = nearest.rows[: self.shown]

    def real(self) -> Score:
        """What real samples give."""
        by_label = self.data.labels is not None and not self.data.cond
        return {"copies": neighbours.BY_CHANCE} | ({"follows": self._classifier.real} if by_label else {})

    def _following(self, made: Tensor) -> Score:
        """`made` are thumbnails for a cond, and else features."""
        share: float | None
        chance = 0.5
        if self.data.cond:
            share = following.matching(made, self._partners, torch.from_numpy(self.rows))
        elif self.data.labels is not None:
            share = self._classifier.share(made, torch.from_numpy(self.data.labels[self.rows]))
            chance = self._classifier.chance
        else:
            _, texts = distinct([self.data.captions[row] for row in self.rows])
            share = following.matching(made, self._partners, torch.from_numpy(texts))
        if share is None:
            return {}
        return {"follows": share, "follows_error": share_error(share, len(made)), "follows_by_chance": chance}

    @cached_property
    def _partners(self) -> Tensor:
        parts = (self.data.samples(self.rows[first : first + 16]) for first in range(0, len(self.rows), 16))
        if self.data.cond:
            return torch.cat([neighbours.thumbnails(part, self.data.form) for part in parts])
        return torch.cat([self.scorer.extract(part)[0].cpu() for part in parts])

    @cached_property
    def _classifier(self) -> following.Classifier:
        assert self.data.labels is not None
        features = self.scorer.reference()["features"]
        labels = self.data.labels[self.scorer.order()[: len(features)]]
        return following.Classifier(features, torch.from_numpy(labels), self.scorer.device)
