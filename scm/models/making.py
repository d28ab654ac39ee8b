"""Data that a pipeline's teacher makes from prompts, into the cache."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import numpy as np

from scm.data import prompts
from scm.data.cache import cached
from scm.data.dataset import Dataset, Rows
from scm.data.form import to_bytes
from scm.data.parts import Parts
from scm.errors import require
from scm.models.model import Model
from scm.models.sampler import Job, chunks
from scm.runtime.files import digest

SAMPLES_A_PART = 64


def samples(
    teacher: Model, texts: list[str], count: int, shape: tuple[int, ...], guidance: float | None, precision: str
) -> Dataset:
    """`count` of them, which take the `texts` in turn. They do not depend on a run's seed, so runs share them."""
    require(count >= len(texts), f"data.count={count} leaves out some of the {len(texts):,} prompts")
    model = teacher.but(info=replace(teacher.info, form=replace(teacher.info.form, shape=shape)))
    encoder = model.info.encoder
    assert encoder
    captions = [texts[row % len(texts)] for row in range(count)]

    batch = len(chunks(model, count)[0])

    @cache
    def job() -> Job:
        encoded = prompts.encoded(captions, encoder, model.device, precision)
        return Job(model, count, prompt=encoded, guidance=guidance, precision=precision)

    def made(rows: range) -> Iterator[np.ndarray]:
        for first in rows[::batch]:
            x = job()(range(first, min(first + batch, rows.stop))).cpu()
            require(x.isfinite().all(), "the teacher makes samples that are not finite")
            yield from (to_bytes(x) if model.info.form.pictures else x).numpy()

    scale = 1.0 if guidance is None else guidance
    recipe = digest(captions, model.digest(), encoder.family.tokens, model.info.net["guidance"], shape, scale)
    key = recipe, precision, model.times(), model.compute_config_digest(), model.info.form.vae
    parts = Parts.even(count, SAMPLES_A_PART, made)
    found = cached(key, "the teacher's samples", lambda: Rows(count, parts))
    return replace(found, captions=captions, recipe=recipe)
