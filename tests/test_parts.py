"""Decoding and encoding in parts, which processes share and a kill does not lose."""

import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import start
from PIL import Image

from scm.data import images, sources
from scm.data.cache import cached
from scm.data.dataset import DataSettings, Rows
from scm.data.parts import Parts
from scm.errors import UserError

VALUES = np.random.RandomState(0).randn(50, 3).astype("f4")


@pytest.fixture(autouse=True)
def own_cache(monkeypatch):
    monkeypatch.setenv("SCM_CACHE", str(Path("cache").resolve()))


def in_parts(before, stamp=""):
    def read(rows):
        for row in rows:
            before(row)
            yield VALUES[row]

    return cached("key", "it", lambda: Rows(50, Parts.even(50, 8, read)), stamp).values


def fail_at_30(row):
    if row == 30:
        raise KeyboardInterrupt


@pytest.mark.parametrize(("stamp", "first"), [("", 24), ("the source has changed", 0)])
def test_only_the_part_in_hand_is_lost(stamp, first):
    with pytest.raises(KeyboardInterrupt):
        in_parts(fail_at_30)
    read = []
    assert np.array_equal(in_parts(read.append, stamp), VALUES) and read == list(range(first, 50))
    assert not list(Path("cache/data").glob("*.parts-*"))


def test_each_part_is_read_once_by_those_who_share_the_cache():
    together, read = threading.Barrier(3, timeout=60), []

    def before(row):
        read.append(row)
        if row in (0, 8, 16):  # so that three parts are in hand at once
            together.wait()

    with ThreadPoolExecutor(3) as pool:
        assert all(np.array_equal(values, VALUES) for values in pool.map(in_parts, [before] * 3))
    assert sorted(read) == list(range(50))


def hang_at_30(row):
    if row == 30:
        Path("hanging").touch()
        time.sleep(1000)


@pytest.mark.slow
def test_a_process_waits_for_a_part_in_another_ones_hand_and_takes_it_when_that_is_killed():
    victim = start("-c", "import test_parts as T; T.in_parts(T.hang_at_30)")
    while not Path("hanging").exists():
        assert victim.poll() is None
        time.sleep(0.05)
    read = []

    def before(row):
        read.append(row)
        if row == 49:
            threading.Timer(1, os.kill, (victim.pid, signal.SIGKILL)).start()

    assert np.array_equal(in_parts(before), VALUES) and read == [*range(32, 50), *range(24, 32)]
    victim.communicate()


@pytest.mark.parametrize("source", ["data", "data.zip", "data.tar"])
def test_pictures_come_alike_in_any_parts_and_are_checked_together(source, monkeypatch):
    def load(**changed):
        for number, picture in {f"p{number}": x for number, x in enumerate(pixels)}.items():
            Image.fromarray(changed.get(number, picture)).save(f"data/{number}.png")
        if source != "data":
            shutil.make_archive("data", source[-3:], "data")
        return sources.load(DataSettings(source, channels=1))

    monkeypatch.setattr(images, "FILES_A_PART", 2)
    Path("data").mkdir()
    pixels = np.arange(5, dtype="u1")[:, None, None].repeat(4, 1).repeat(4, 2)
    with pytest.raises(UserError, match=r"data\.range"):
        load()
    pixels[4] = 255  # which the other parts, being dark, do not tell
    assert np.array_equal(load().values[:, 0], pixels)
    with pytest.raises(UserError, match=r"p4.png is 4x2, .*p0.png 4x4"):
        load(p4=pixels[4, :2])
