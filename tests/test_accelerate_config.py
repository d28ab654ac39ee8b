"""The saved configuration that `accelerate launch` exports as environment variables."""

from pathlib import Path

import pytest
import torch
from accelerate.state import AcceleratorState
from helpers import TOY, words

from scm.runtime import processes


@pytest.fixture(autouse=True)
def reset_accelerator_state():
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def test_a_dynamo_backend_does_not_compile_the_objective(monkeypatch):
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "EAGER")
    module = torch.nn.Linear(2, 2)
    assert processes.accelerator().prepare_model(module) is module


def test_a_run_names_the_options_that_it_overrides(monkeypatch, ok):
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "NO")
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "4")
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    output = ok("train", "toy", *words(TOY), "precision=auto").err
    assert output.count("accelerate's") == 1
    assert "gradient_accumulation_steps=4 is ignored" in output
    assert "bf16 on 1 x" in output


@pytest.mark.parametrize(
    "variable, backend",
    [
        ("ACCELERATE_USE_FSDP", "FSDP"),
        ("ACCELERATE_USE_DEEPSPEED", "DeepSpeed"),
        ("ACCELERATE_USE_MEGATRON_LM", "Megatron-LM"),
        ("ACCELERATE_USE_PARALLELISM_CONFIG", "parallelism_config"),
    ],
)
def test_an_unsupported_backend_is_rejected_before_training(variable, backend, monkeypatch, refused):
    monkeypatch.setenv(variable, "true")
    message = refused("train", "toy")
    assert f"configured for {backend}" in message
    assert "shard=true" in message
    assert not Path("runs").exists()
