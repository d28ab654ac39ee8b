"""Format-2 runs that commit 492154d wrote still load, reproduce their samples and resume.

`run` is a U-Net run with a first stage. `lora` is a rank-2 `distill` run on the Stable Diffusion pipeline in `base`.
Both stopped at step 4. That commit sampled `samples.npy` at step 4, and `samples-step-6.npy` after resuming to step 6.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT

import scm

STORED_PROJECT_DIRECTORY = "/home/user/project"
PROMPTS = {"run": None, "lora": ["a pink circle", "a red square"]}


@pytest.fixture(autouse=True)
def format_2_project(tmp_path):
    """Copy the project to the working directory, and rewrite its stored absolute paths to match."""
    shutil.copytree(ROOT / "tests/fixtures/format-2", tmp_path, dirs_exist_ok=True)
    for path in tmp_path.rglob("*.json"):
        path.write_bytes(path.read_bytes().replace(STORED_PROJECT_DIRECTORY.encode(), tmp_path.as_posix().encode()))


def assert_samples_match(run_name, file_name):
    samples = scm.load(run_name).sample(2, steps=2, seed=0, prompt=PROMPTS[run_name], precision="fp32")
    expected = torch.from_numpy(np.load(Path(run_name, file_name)))
    torch.testing.assert_close(samples, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("run_name", PROMPTS)
def test_format_2_model_reproduces_stored_samples(run_name):
    assert_samples_match(run_name, "samples.npy")


@pytest.mark.cpu
@pytest.mark.parametrize("run_name", PROMPTS)
def test_format_2_run_resumes_to_stored_samples(run_name, ok):
    assert "steps 5 to 6" in ok("train", run_name, "steps=6").err
    assert_samples_match(run_name, "samples-step-6.npy")
