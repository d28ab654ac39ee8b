import json
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, TOY, words

pytestmark = pytest.mark.slow


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("how", ["wheel", "git"])
def test_an_installed_copy_runs_outside_the_checkout(how):
    """The new environment borrows this one's torch and other libraries, which would take minutes to install."""
    shutil.copytree(ROOT, "source", ignore=shutil.ignore_patterns(".*", "runs", "__pycache__"))
    run(sys.executable, "-m", "venv", "env")
    (next(Path("env/lib").glob("*/site-packages")) / "libraries.pth").write_text("\n".join(site.getsitepackages()))
    if how == "wheel":
        run("env/bin/pip", "wheel", "--no-deps", "./source")
    else:
        git = "git", "-C", "source", "-c", "user.name=test", "-c", "user.email=test@example.org"
        for step in (["init"], ["add", "."], ["commit", "-m", "test"]):
            run(*git, *step)
    package = next(Path().glob("*.whl")) if how == "wheel" else f"git+{Path('source').resolve().as_uri()}"
    run("env/bin/pip", "install", "--no-deps", "--ignore-installed", package)
    shutil.rmtree("source")
    assert run("env/bin/python", "-c", "import scm; print(scm.__file__)").startswith(str(Path("env").resolve()))
    run("env/bin/scm", "train", "toy", *words(TOY | {"eval.every": 4}))
    run("env/bin/scm", "sample", "runs/toy", "--out", "points.npz")
    run("env/bin/scm", "ablate", "timesteps", "seeds=0", "steps=2", "pretrain.steps=2", "eval.n=16")
    assert json.loads(Path("runs/toy/model/config.json").read_text())["kind"] == "consistency"
    assert Path("points.npz").exists() and "qinglong" in Path("runs/timesteps/report.html").read_text()
