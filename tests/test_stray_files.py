"""Files that scm did not write into a run directory are ignored and never deleted."""

from pathlib import Path

import pytest
import torch
from helpers import TOY

import scm
from scm.models.snapshots import Snapshots
from scm.runtime import processes
from scm.training import checkpoints, shards

APPLE_DOUBLE_HEADER = b"\x00\x05\x16\x07"
STRAY_FILES = [
    "checkpoints/step-000000008-keep.safetensors",
    "checkpoints/step-000000008 copy.safetensors",
    "checkpoints/step-000000008.safetensors.bak",
    "checkpoints/step-best.safetensors",
    "checkpoints/step-1.safetensors",
    "checkpoints/step-000000099.backup.shards/notes.json",
    "checkpoints/._step-000000008.safetensors",
    "snapshots/000000008 (1).safetensors",
    "snapshots/._000000008.safetensors",
    "samples/favourite.png",
    "model/LICENSE",
    "model/._model.safetensors",
    "best/notes.txt",
]


def test_a_resume_ignores_and_keeps_stray_files(ok):
    run = scm.train("toy", TOY, out="run")
    for name in STRAY_FILES:
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_bytes(APPLE_DOUBLE_HEADER)
    output = ok("train", "run", "steps=12", "checkpoint_every=1").err
    assert "steps 9 to 12" in output
    assert "damaged" not in output
    assert [checkpoints.step_of(path) for path in checkpoints.newest_first(run / "checkpoints")] == [12, 11]
    assert Snapshots(run).files() == {}
    assert [name for name in STRAY_FILES if (run / name).read_bytes() != APPLE_DOUBLE_HEADER] == []


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("pattern", ["._{}.safetensors", "{} copy.safetensors", "other.safetensors"])
def test_stray_files_do_not_damage_a_sharded_checkpoint(pattern, monkeypatch):
    monkeypatch.setattr(processes, "hosts", lambda: None)
    directory = Path("step-000000003.shards")
    expected = torch.randn(4, 2)
    shards.write(directory, {"weight": expected}, '{"format_version": 2, "step": 3, "seconds": 1}')
    (shard,) = directory.glob("*.safetensors")
    shard.with_name(pattern.format(shard.stem)).write_bytes(APPLE_DOUBLE_HEADER)
    restored = {"weight": torch.zeros(4, 2)}
    checkpoints.fill(restored, checkpoints.load(Path()).tensors)
    assert torch.equal(restored["weight"], expected)
