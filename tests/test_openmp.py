"""The commands limit OpenMP's spin-waiting, as the runtime itself reports."""

import os
import platform

import pytest
from helpers import finish, start

SCRIPT = "import atexit; atexit.register(__import__, 'torch'); from scm.cli.app import main; main()"


@pytest.mark.skipif(platform.system() != "Linux", reason="only Linux builds of torch use GNU OpenMP")
@pytest.mark.parametrize(
    "settings, expected", [({}, 300), ({"GOMP_SPINCOUNT": "7"}, 7), ({"OMP_WAIT_POLICY": "passive"}, 0)], ids=str
)
def test_a_command_sets_the_spin_count_before_torch_loads(monkeypatch, settings, expected):
    monkeypatch.delitem(os.environ, "GOMP_SPINCOUNT", raising=False)
    output = finish(start("-c", SCRIPT, "--help", env=settings | {"OMP_DISPLAY_ENV": "verbose"}))
    assert f"GOMP_SPINCOUNT = '{expected}'" in output
