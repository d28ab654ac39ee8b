import os
import sys
from types import SimpleNamespace

import pytest
import torch
from helpers import TINY
from hypothesis import settings

import scm
from scm.cli.app import main

os.environ |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
torch.set_num_threads(1)
settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda", "simulated"], default="cpu", help="what the product finds")


def pytest_configure(config):
    if config.option.device != "cuda":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        raise pytest.UsageError("--device=cuda needs a CUDA GPU, and torch finds none")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(config, items):
    if config.option.device != "cuda":
        for item in (item for item in items if item.get_closest_marker("slow_without_a_card")):
            item.add_marker(pytest.mark.slow)
    if config.option.device != "cpu":
        for item in (item for item in items if item.get_closest_marker("cpu")):
            item.add_marker(pytest.mark.skip(reason="it holds on a CPU alone"))


@pytest.fixture(scope="session", autouse=True)
def device(request):
    """`simulated` shows, with no card, that the tests themselves are fit for one."""
    if request.config.option.device != "simulated":
        yield
        return
    from simulation import simulated_cuda

    with simulated_cuda():
        yield


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    os.environ["SCM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run a command in this process."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["scm", *map(str, words)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(code=stop.value.code, out=out, err=err)

    return run


@pytest.fixture
def ok(cli):
    def run(*words):
        result = cli(*words)
        assert result.code == 0, result.err
        return result

    return run


@pytest.fixture
def refused(cli):
    """Run a command that must fail with one line, and return that line."""

    def run(*words):
        result = cli(*words)
        assert result.code == 1
        (line,) = [line for line in result.err.splitlines() if line.startswith("error: ")]
        assert result.err.endswith(line + "\n")
        return line

    return run


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory):
    """A consistency model of 8-pixel shapes, with its teacher. Tests must not change it."""
    return scm.train("demo", TINY, out=tmp_path_factory.mktemp("tiny") / "run")


@pytest.fixture(scope="session")
def guided_run(tmp_path_factory):
    guided = {"data.labels": True, "objective.name": "scd", "objective.guidance": [1, 3]}
    return scm.train("demo", TINY | guided, out=tmp_path_factory.mktemp("guided") / "run")
