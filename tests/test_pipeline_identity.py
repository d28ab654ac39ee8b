"""A model depends on its base pipeline's content, and not on its location."""

import json
import shutil
from pathlib import Path

import diffusers as D
import pipelines
import pytest
import torch
from helpers import TINY, same_state, words
from huggingface_hub import errors
from pipelines import get_overrides, update_json

import scm
from scm.pipelines import digests
from scm.training.provenance import Provenance

CHANGES = {
    "scheduler": lambda: update_json("base/scheduler/scheduler_config.json", beta_schedule="linear"),
    "text_encoder": lambda: pipelines.clip().save_pretrained("base/text_encoder"),
    "tokenizer": lambda: update_json("base/tokenizer/tokenizer_config.json", pad_token="<end>"),
    "vae": lambda: update_json("base/vae/config.json", scaling_factor=1.0),
    "unet": lambda: update_json("base/unet/config.json", flip_sin_to_cos=False),
}


def train_in(directory, recipe="distill", rank=2, absolute_paths=False):
    """Train `directory/run` for 4 steps on `directory/base`, and keep only the checkpoint of step 2."""
    pipelines.write_data(directory)
    pipelines.saved("sd", directory / "base")
    root = directory.resolve() if absolute_paths else directory
    overrides = get_overrides("sd", root / "base", root) | {"lora.rank": rank, "checkpoint_every": 2}
    scm.train(recipe, overrides, out=root / "run")
    shutil.copytree(directory / "run", "uninterrupted")
    max((directory / "run/checkpoints").iterdir()).unlink()


def load_and_sample(source):
    return scm.load(source, "cpu").sample(1, steps=2, prompt="a red circle")


@pytest.mark.parametrize("recipe, rank", [("finetune", 2), ("finetune", None), ("distill", 2)])
def test_a_changed_component_is_refused_by_name(recipe, rank, refused):
    train_in(Path(), recipe, rank)
    shutil.copytree("base", "original")
    for name, apply_change in CHANGES.items():
        apply_change()
        assert refused("train", "run").endswith(f"restore its {name}")
        assert refused("sample", "run", "--prompt", "a square").endswith(f"restore its {name}")
        shutil.copytree("original", "base", dirs_exist_ok=True)


def test_files_that_no_result_depends_on_may_change():
    train_in(Path())
    expected = load_and_sample("run")
    update_json("base/text_encoder/config.json", _name_or_path="/elsewhere", transformers_version="9.0.0")
    update_json("base/model_index.json", _diffusers_version="9.0.0", requires_safety_checker=True)
    for name in ("README.md", "scheduler/scheduler_config copy.json", "text_encoder/._model.safetensors"):
        Path("base", name).write_text("Notes.")
    assert torch.equal(load_and_sample("run"), expected)


@pytest.mark.parametrize("recipe, absolute_paths", [("distill", True), ("finetune", False)])
def test_a_renamed_project_resumes(recipe, absolute_paths, ok, monkeypatch):
    train_in(Path("project"), recipe, absolute_paths=absolute_paths)
    expected = load_and_sample("project/run")
    Path("project").rename("renamed")
    monkeypatch.setenv("SCM_CACHE", str(Path("another-cache").resolve()))
    assert torch.equal(load_and_sample("renamed/run"), expected)
    assert "steps 3 to 4" in ok("train", "renamed/run").err
    assert torch.cuda.is_available() or same_state("renamed/run", "uninterrupted")


@pytest.mark.parametrize("recipe", ["distill", "finetune"])
def test_a_moved_base_is_accepted_if_its_digests_match(recipe, ok, refused):
    train_in(Path(), recipe)
    Path("base").rename("moved")
    assert "resume with init_from=PATH" in refused("train", "run")
    pipelines.sd().save_pretrained("other")
    assert "restore its text_encoder, unet" in refused("train", "run", "init_from=other")
    output = ok("train", "run", "init_from=moved").err
    assert "steps 3 to 4" in output
    assert "Encoding the captions" not in output
    assert torch.cuda.is_available() or same_state("run", "uninterrupted")
    assert load_and_sample("run").isfinite().all()


@pytest.mark.parametrize("objective", ["sct", "scd"])
def test_a_moved_init_from_of_our_own_network_is_accepted_if_its_digest_matches(objective, tiny_run, ok, refused):
    shutil.copytree(tiny_run / "teacher/model", "start")
    overrides = {key: value for key, value in TINY.items() if not key.startswith("pretrain.")}
    ok("train", "demo", *words(overrides | {"init_from": "start", "objective.name": objective}), "out=run")
    other = scm.load("start")
    next(other.net.parameters()).data += 1
    other.save("other")
    Path("start").rename("moved")
    steps = f"steps={TINY['steps'] + 2}"
    assert "init_from: start -> other" in refused("train", "run", "init_from=other", steps)
    assert f"to {TINY['steps'] + 2}" in ok("train", "run", "init_from=moved", steps).err


def test_a_changed_scheduler_of_a_ddpm_teacher_is_refused(ok, refused):
    pipelines.saved("ddpm", Path("base"))
    overrides = {key: value for key, value in TINY.items() if not key.startswith("pretrain.")}
    overrides |= {"init_from": None, "teacher": "base", "objective.name": "scd", "data.size": pipelines.SIDE}
    ok("train", "demo", *words(overrides), "out=run")
    update_json("base/scheduler/scheduler_config.json", beta_end=0.03)
    assert "the content of the teacher's configuration" in refused("train", "run", f"steps={TINY['steps'] + 2}")


def test_a_converted_init_from_is_still_the_teacher_in_reports():
    pipelines.saved("ddpm", Path("base"))
    overrides = {key: value for key, value in TINY.items() if not key.startswith(("pretrain.", "net."))}
    run = scm.train("demo", overrides | {"init_from": "base", "objective.name": "sct", "data.size": pipelines.SIDE})
    assert Provenance.of(run).teacher(scm.load(run), False).digest() == scm.load("base").digest()


def test_a_model_outside_its_run_finds_its_base_or_says_how(monkeypatch):
    train_in(Path())
    expected = load_and_sample("run")
    shutil.copytree("run/model", "elsewhere/model")
    assert torch.equal(load_and_sample("elsewhere/model"), expected)
    monkeypatch.setenv("SCM_CACHE", str(Path("another-cache").resolve()))
    with pytest.raises(scm.UserError, match=r"set lineage\.source in the model's config\.json"):
        load_and_sample("elsewhere/model")
    lineage = json.loads(Path("run/model/config.json").read_text())["lineage"]
    update_json("elsewhere/model/config.json", lineage=lineage | {"source": "../../base"})
    assert torch.equal(load_and_sample("elsewhere/model"), expected)


def test_a_cached_file_digest_follows_the_content(monkeypatch):
    monkeypatch.setattr(digests, "MIN_CACHED_BYTES", 0)
    path = Path("weights")
    path.write_bytes(b"first")
    first = digests.compute_files_digest([path])
    with monkeypatch.context() as patch:
        patch.setattr(digests, "file_digest", None)
        assert digests.compute_files_digest([path]) == first
    path.write_bytes(b"the second")
    assert digests.compute_files_digest([path]) != first


@pytest.mark.parametrize("variant", [None, "fp16"])
def test_a_cache_that_diffusers_filled_loads_offline(variant, monkeypatch):
    from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache

    revision, repository = "a" * 40, Path("hub/models--owner--name").resolve()
    snapshot = repository / "snapshots" / revision
    pipelines.sdxl().save_pretrained(snapshot, variant=variant)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)
    names = [str(path.relative_to(snapshot)) for path in snapshot.rglob("*.*")]
    not_downloaded = ["vae_1_0/config.json", "README.md", "unet/diffusion_pytorch_model.safetensors"]
    write_tree_cache(str(repository), revision, dict.fromkeys(names + not_downloaded, TreeCacheEntry(1, revision)))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert D.DiffusionPipeline.from_pretrained(snapshot, variant=variant)
    assert torch.equal(load_and_sample("owner/name"), load_and_sample(snapshot))


def test_a_gated_repository_gives_the_whole_remedy(refused, monkeypatch):
    def deny_access(*args, **kwargs):
        raise errors.GatedRepoError.__new__(errors.GatedRepoError)

    monkeypatch.setattr("huggingface_hub.snapshot_download", deny_access)
    message = refused("sample", "owner/gated", "--prompt", "a square")
    assert "accept its terms at https://huggingface.co/owner/gated, then log in with `hf auth login`" in message
