"""What the run around a model knows, and the model's own folder does not: the paths of its data and its teacher."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from scm.config import recipes
from scm.config.schema import section
from scm.data import pairing, sources
from scm.data.captions import is_prompt_file
from scm.data.dataset import DataSettings
from scm.errors import UserError
from scm.models import loading, standing
from scm.models.base_location import resolve_recorded_path
from scm.models.edm_pickle import is_edm_snapshot
from scm.models.model import Model
from scm.runtime.console import say
from scm.runtime.settings import parse
from scm.training.folder import RunFolder
from scm.training.planning.origins import data_digest

UNMATCHED_DIGEST = "unmatched"  # equals no data set's digest


@dataclass(frozen=True)
class Provenance:
    run: RunFolder

    @classmethod
    def of(cls, source: str | Path) -> Self:
        """A model on the Hub lies in no run, and nor does an EDM snapshot."""
        is_directory = loading.is_local(source) and not is_edm_snapshot(source)
        return cls(RunFolder(loading.locate(source).parent if is_directory else source))

    @cached_property
    def record(self) -> dict[str, Any]:
        """Empty for a model that lies in no run."""
        return standing.record(self.run.path)

    @property
    def data(self) -> str | None:
        """None for built-in data, which the model names. It follows a project that has moved."""
        data = self.record.get("data")
        if not data or not Path(data).is_absolute():
            return None
        return str(resolve_recorded_path(self.run.path, data))

    @property
    def pictures(self) -> str | None:
        """The data, if there is still something to find copies in."""
        return self.data if self.data and Path(self.data).exists() and not is_prompt_file(self.data) else None

    def attach_sample_digest(self, model: Model, data: str | None) -> Model:
        """Take `sample_digest` from the run, for a model that was saved without it. `data` may be the training data."""
        if model.info.sample_digest or not self.data:
            return model
        sample_digest = self.record.get("sample_digest") or self._find_sample_digest(model, data)
        return model.but(info=replace(model.info, sample_digest=sample_digest))

    def _find_sample_digest(self, model: Model, data: str | None) -> str:
        """Such a run records only the joint digest of its samples, labels, captions and conds."""
        for source in filter(None, [self.pictures, data]):
            with suppress(UserError):
                settings = parse(DataSettings, section(self.run.settings(), "data") | {"source": source})
                settings = replace(settings, cond=self.record.get("cond") or settings.cond)
                dataset = pairing.attached(sources.load(settings), settings)
                forms = (replace(dataset.form, vae=vae) for vae in (None, model.info.form.vae))
                if self.record["digests"]["data"] in (data_digest(replace(dataset, form=form)) for form in forms):
                    return dataset.digest
        return UNMATCHED_DIGEST

    def cond(self, data: str | None) -> str | None:
        """That of the training data, unless other `data` is given."""
        return None if data else self.record.get("cond")

    def teacher_source(self) -> str | None:
        """The model that the run distilled, or else started from."""
        settings = self.run.settings() if self.run.is_run() else {}
        role = "teacher" if settings.get("teacher") else "init_from"
        source = settings.get(role)
        if not source or self.record.get("origins", {}).get(role, {}).get("kind") != "diffusion":
            return None
        if recipes.is_recipe(source):
            source = settings.get("pretrain.out") or str((self.run.path / "teacher").resolve())
        begun_at = resolve_recorded_path(self.run.path, source)
        return str(begun_at) if loading.is_local(begun_at) else source

    def teacher(self, model: Model, trust_code: bool | str) -> Model | None:
        """On the model's device. A diffusion model has none."""
        source = None if model.info.sampler.is_velocity else self.teacher_source()
        if not source:
            return None
        public = source in self.record.get("public", [source])
        try:
            if not public and not loading.is_local(source):
                raise UserError(f"{source} is gone")
            teacher = loading.load(source, model.device, trust_code)
            if self._has_changed(teacher, source, model):
                raise UserError(f"the weights in {source} have changed since training")
            return teacher
        except UserError as error:
            say(f"The teacher is left out: {error}")
            return None

    def _has_changed(self, teacher: Model, source: str, student: Model) -> bool:
        if lineage := student.info.lineage:  # a DDPM pipeline loads as another kind of model than it trains as
            return lineage.digest != lineage.base.digest
        digests = self.record["digests"]
        is_converted = is_edm_snapshot(source) or not teacher.info.net  # as an init_from, before it was hashed
        expected = digests.get("teacher") or (None if is_converted else digests.get("init_from"))
        return expected is not None and teacher.digest() != expected
