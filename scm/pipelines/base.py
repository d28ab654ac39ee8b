"""The pipeline that a model is made from: a diffusers folder or a Hub id. Its parts are loaded as they are needed."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self
from weakref import WeakValueDictionary

import torch
from torch import nn

from scm.errors import explained, optional, require
from scm.pipelines import digests
from scm.pipelines.families import FAMILIES
from scm.pipelines.family import Family
from scm.pipelines.schedules import Flow, Steps
from scm.runtime import hub, pretrained
from scm.runtime.console import say
from scm.runtime.files import digest
from scm.runtime.hardware import DTYPES
from scm.runtime.randomness import forked
from scm.trigflow import Prediction

INDEX = "model_index.json"
LIBRARIES = "diffusers", "transformers", "stable_diffusion"  # the last is where diffusers keeps its safety checker
TEXT_COMPONENTS = "text_encoder", "tokenizer"  # prefixes of their names
UNUSED_COMPONENTS = "safety_checker", "feature_extractor", "image_encoder"  # by training and sampling
_opened: "WeakValueDictionary[tuple[str, str], Base]" = WeakValueDictionary()


@dataclass(frozen=True)
class Lineage:
    """How a model comes from its pipeline."""

    source: str  # a directory's absolute path, or a Hub id; empty if the directory is not known
    revision: str | None = None  # of a Hub id
    digest: str | None = None  # of the network's files
    prediction: Prediction = "flow"
    rank: int | None = 0  # of its LoRA; None if all weights are trained, and 0 if none are
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"  # of the frozen weights
    tuned: bool = False  # whether those differ from the pipeline's, so that the model holds them
    component_digests: dict[str, str] = field(default_factory=dict, hash=False)  # of all else; empty in format 2
    timestep_spacing: str | None = None  # that replaces the scheduler's

    @cached_property
    def base(self) -> "Base":
        return Base.of(self.source, self.revision)

    def record_digests(self) -> Self:
        return replace(self, digest=self.base.digest, component_digests=self.base.component_digests)

    def list_changed_components(self) -> list[str]:
        """Those that differ from the recorded digests. A model that stores the network's weights needs no others."""
        recorded = self.component_digests
        actual = self.base.component_digests if recorded else {}
        changed = {name for name in recorded.keys() | actual.keys() if recorded.get(name) != actual.get(name)}
        if self.rank is not None and not self.tuned and self.digest and self.digest != self.base.digest:
            changed.add(self.base.kind.part)
        return sorted(changed)

    def check_unchanged(self) -> None:
        changed = ", ".join(self.list_changed_components())
        problem = f"the pipeline {self.source} has changed since this model was trained on it"
        require(not changed, f"{problem}: restore its {changed}")
        if not (self.revision or self.component_digests):
            say(f"Cannot verify the text encoders and scheduler of {self.source}: format 2 stores no digest of them.")


class Base:
    def __init__(self, source: str, revision: str | None, folder: Path) -> None:
        self.source = source
        self.revision = revision
        self.folder = folder
        self.nulls: dict[Any, Any] = {}  # the encoded empty prompt, once that is known
        with explained(f"cannot read the diffusers pipeline {source}", LookupError, TypeError):
            self.index = self.settings("", INDEX)
            kind = self.index["_class_name"]
            known = f"It knows {', '.join(FAMILIES)}; docs/extending.md shows how to add one"
            require(kind in FAMILIES, f"{source} is a {kind}, for which scm has no adapter. {known}")
            self.kind = FAMILIES[kind]
            self.parts = {name: of[0] for name, of in self.index.items() if isinstance(of, list) and of[0]}
            for name, library in self.parts.items():
                require(library in LIBRARIES, f"the {name} of {source} is code from {library}, which scm does not run")
            self.settings("scheduler", "scheduler_config.json")  # for its error message
            stock = self.load_pipeline(["scheduler"], **{self.kind.part: self.skeleton()})
            self.config = getattr(stock, self.kind.part).config  # after the pipeline's corrections of old configs
            self.schedule = (Flow if self.kind.flow else Steps)(stock.scheduler)
            self.label_indices: dict[str, int] = getattr(stock, "labels", {})  # by class name
            for key in self.family().unsupported(self.index):
                require(False, f"{source} has {key}={(self.index | self.config)[key]}, which scm cannot train in place")

    @classmethod
    def of(cls, source: str, revision: str | None = None) -> "Base":
        """Only a Hub id has a `revision`."""
        if revision:
            key = source, revision
        else:
            problem = (
                f"base pipeline {source} is gone" if source else "base pipeline is a local one, at an unknown path"
            )
            advice = "set lineage.source in the model's config.json to its path, or resume with init_from=PATH"
            require(source and Path(source).is_dir(), f"this model's {problem}: {advice}")
            key = source, _stamp(Path(source))
        if not (base := _opened.get(key)):
            with explained(f"the Hub did not give {source}"):
                folder = hub.download_configs(source, revision) if revision else Path(source)
            base = _opened[key] = Base(source, revision, folder)
        return base

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def settings(self, part: str, name: str = "config.json") -> dict[str, Any]:
        return pretrained.settings(self.folder, part, name)

    def weights_of(self, part: str) -> Path:
        place = pretrained.place(self.folder, part)
        if not self.revision:
            return self.folder / place
        with explained(f"the Hub did not give the {part} of {self.source}"):
            return pretrained.download(self.source, place, self.revision)

    @cached_property
    def digest(self) -> str:
        """Of the network's weights."""
        return self.revision or digests.compute_files_digest(pretrained.files(self.weights_of(self.kind.part)))

    @cached_property
    def component_digests(self) -> dict[str, str]:
        """Of what else training and sampling read. The VAE's weights have their own, and a Hub revision fixes all."""
        if self.revision:
            return {}
        options = {key: value for key, value in self.index.items() if not isinstance(value, list)}
        result = {INDEX: digests.compute_config_digest(options)}
        with explained(f"cannot read the diffusers pipeline {self.source}"):
            for name in self.parts:
                if name not in UNUSED_COMPONENTS:
                    result[name] = digests.compute_component_digest(self.weights_of(name), name.startswith("text_enc"))
        return result

    @cached_property
    def text_digest(self) -> str:
        """Identifies the content on which an encoded prompt depends."""
        text_digests = {
            name: value for name, value in self.component_digests.items() if name.startswith(TEXT_COMPONENTS)
        }
        return digest(self.revision, self.kind.pipeline, sorted(text_digests.items()))

    def family(self, tokens: int | None = None, guidance: float | None = None) -> Family:
        factor = pretrained.vae_factor(self.settings("vae")) if "vae" in self.parts else 1
        tokenizer = self.folder / "tokenizer" / "tokenizer_config.json"
        length = self.settings("tokenizer", tokenizer.name).get("model_max_length") if tokenizer.exists() else None
        return self.kind(self.config, factor, length or 77, tokens, guidance)

    @property
    def latent_scale(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """The mean and spread, of each channel or of all, by which the pipeline scales its VAE's latents."""
        vae = self.settings("vae")
        mean = vae.get("latents_mean") or [vae.get("shift_factor") or 0.0]
        std = vae.get("latents_std") or [1.0]
        return tuple(map(float, mean)), tuple(x / vae.get("scaling_factor", 0.18215) for x in std)

    @property
    def _network_class(self) -> Any:
        return getattr(optional("diffusers", "diffusers"), self.kind.network)

    def skeleton(self) -> Any:
        """The network, with no weights."""
        with torch.device("meta"):
            return self._network_class.from_config(self.settings(self.kind.part)).eval().requires_grad_(False)

    def network(self, precision: str) -> nn.Module:
        """Frozen. Where the meta device is the default, nothing is read."""
        is_meta = torch.get_default_device().type == "meta"
        return self.skeleton() if is_meta else self.load_component(self.kind.part, precision)

    def load_pipeline(self, names: Collection[str], precision: str | None = None, **components: Any) -> Any:
        """The stock pipeline with the given `components` and those in `names`. All others are None.

        Each component is read from the variant that it has, in `precision` or else in its stored dtype.
        """
        optional("transformers", "diffusers")
        cpu = torch.device("cpu")
        with explained(f"cannot read the diffusers pipeline {self.source}"), forked(cpu), cpu, pretrained.quiet():
            for name in (key for key, value in self.index.items() if isinstance(value, list) and key not in components):
                if name not in names:
                    components[name] = None
                elif (self.folder / name / "config.json").exists() or name.startswith("text_encoder"):
                    components[name] = self.load_component(name, precision)
                elif self.revision and name != "scheduler":  # a tokenizer has more than JSON files
                    hub.download_files(self.source, [f"{name}/*"], self.revision)
            return self.kind.stock().from_pretrained(self.folder, **components)

    def load_component(self, name: str, precision: str | None = None) -> Any:
        library, class_name = self.index[name]
        module = optional("diffusers.pipelines.stable_diffusion" if library == LIBRARIES[-1] else library, "diffusers")
        component_class = self._network_class if name == self.kind.part else getattr(module, class_name)
        with explained(f"cannot read the {name} of the pipeline {self.source}"), forked(torch.device("cpu")):
            directory = self.weights_of(name)
            dtype = DTYPES[precision] if precision else pretrained.read_stored_dtype(directory)
            return pretrained.load(component_class, directory, dtype)

    def list_missing_components(self) -> list[str]:
        """The optional components that the index names and whose files are absent."""
        missing = [name for name in UNUSED_COMPONENTS if name in self.parts and not (self.folder / name).is_dir()]
        models = [name for name in ("safety_checker", "image_encoder") if name in self.parts and name not in missing]
        return missing + [name for name in models if not pretrained.has_weights(self.weights_of(name))]


def _stamp(folder: Path) -> str:
    """Of the files in the folder and its subfolders, but for those of a run inside it."""
    files = sorted(path for pattern in ("*.*", "*/*.*") for path in folder.glob(pattern) if path.is_file())
    kept = [path for path in files if not (path.parent / "run.json").exists()]
    return digest([(str(path), (stat := path.stat()).st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path in kept])
