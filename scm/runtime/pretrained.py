"""The stored weights of a diffusers or transformers model: whole or in shards, plain or as a variant."""

import json
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from scm.errors import optional, require
from scm.runtime import hub

STEM = "diffusion_pytorch_model"
STEMS = STEM, "model", "pytorch_model"  # the last two are transformers'
PATH_KEYS = "_name_or_path", "name_or_path", "special_tokens_map_file", "tokenizer_file", "vocab_file", "merges_file"


def _forms(folder: Path) -> dict[tuple[str, bool], list[Path]]:
    """The files of each set of weights here, by its variant and whether it is a pickle. The first is to prefer."""
    pattern = rf"(?:{'|'.join(STEMS)})(?:\.(\w+))?(?:-\d+-of-\d+)?(?:\.(\w+))?\.(safetensors|bin)"
    found: dict[tuple[str, bool], list[Path]] = {}
    for path in sorted(folder.glob("*model*")):
        if match := re.fullmatch(pattern, path.name):
            found.setdefault((match[1] or match[2] or "", match[3] == "bin"), []).append(path)
    return dict(sorted(found.items()))


def _preferred(folder: Path) -> tuple[str, bool]:
    forms = _forms(folder)
    require(forms, f"{folder} holds no weights, as {STEM}.safetensors or model.safetensors")
    return next(iter(forms))


def has_weights(directory: Path) -> bool:
    return bool(_forms(directory))


def read_stored_dtype(directory: Path) -> torch.dtype:
    """The half-precision dtype of the stored weights if all have it, and otherwise fp32, which holds any of them."""
    load_state_dict = optional("transformers.modeling_utils", "diffusers").load_state_dict
    tensors = [tensor for path in files(directory) for tensor in load_state_dict(str(path), "meta").values()]
    dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
    return dtypes.pop() if dtypes in ({torch.float16}, {torch.bfloat16}) else torch.float32


def files(folder: Path) -> list[Path]:
    """Those that `load` reads."""
    return _forms(folder)[_preferred(folder)]


def place(folder: Path, part: str, name: str = "config.json") -> str:
    """The subfolder of a pipeline's `part`. The oldest pipelines have none."""
    return part if (folder / part / name).exists() or not (folder / name).exists() else ""


def settings(folder: Path, part: str, name: str = "config.json") -> dict[str, Any]:
    path = folder / place(folder, part, name) / name
    require(path.exists(), f"{folder} is no whole diffusers pipeline: it lacks {Path(part, name)}")
    return json.loads(path.read_text(encoding="utf-8-sig"))


def licence(folder: Path) -> str | None:
    """As its model card names it."""
    from huggingface_hub.repocard import REGEX_YAML_BLOCK

    card = folder / "README.md"
    head = card.is_file() and REGEX_YAML_BLOCK.search(card.read_text(encoding="utf-8-sig", errors="replace"))
    line = head and re.search(r"""^license:[\s\["'-]*(\w[\w.+-]*)""", head[2], re.MULTILINE)
    return line[1] if line else None


def download(repository: str, part: str = "", revision: str | None = None) -> Path:
    """The folder `part` of a Hub repository, with one form of its weights."""
    prefix = f"{part}/" if part else ""
    for variant in ("", ".fp16", ".bf16"):
        for kind in ("safetensors", "bin"):
            names = [f"{stem}{variant}{shard}.{kind}" for stem in STEMS for shard in ("", f"-*-of-{'[0-9]' * 5}")]
            names += [f"{stem}-*{variant}.{kind}" for stem in STEMS if variant]  # as older releases named shards
            folder = hub.download_files(repository, [f"{prefix}{name}" for name in ("*.json", *names)], revision) / part
            if _forms(folder):
                return folder
    return folder


def load(cls: Any, folder: Path, dtype: torch.dtype = torch.float32) -> Any:
    """Frozen. Both libraries read a pickle with `weights_only`, so none of its code runs."""
    variant, pickled = _preferred(folder)
    options = {"variant": variant or None, "use_safetensors": not pickled, "output_loading_info": True}
    module, report = cls.from_pretrained(folder, dtype=dtype, **options)
    require(not report["missing_keys"], f"the weights in {folder} lack {', '.join(sorted(report['missing_keys'])[:3])}")
    if hasattr(module, "register_to_config"):
        module.register_to_config(_name_or_path="")  # which would be saved with it
    return module.eval().requires_grad_(False)


def vae_factor(config: Mapping[str, Any]) -> int:
    """The pixels along the side of one latent, from a VAE's settings."""
    levels = config.get("block_out_channels") or config.get("encoder_block_out_channels")
    return 2 ** (len(levels) - 1) if levels else config.get("scale_factor_spatial") or 8


@contextmanager
def quiet() -> Iterator[None]:
    """Without diffusers' bars, and its warnings about parts that were left out on purpose."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore", category=FutureWarning))  # of outdated configs
        for name in ("diffusers", "transformers"):
            logging = optional(f"{name}.utils.logging", "diffusers")
            if logging.is_progress_bar_enabled():
                stack.callback(logging.enable_progress_bar)
                logging.disable_progress_bar()
        logging = optional("diffusers.utils.logging", "diffusers")
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        yield
