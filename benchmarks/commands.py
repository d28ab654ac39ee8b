"""Whole commands, each in a new process, beside the same work in Python."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import scm
from benchmarks.steps import DEFAULT, GPU, HOME, SIZES, Races, trainer
from benchmarks.timing import Contender
from scm.data import sources
from scm.data.dataset import DataSettings
from scm.timesteps.families import FAMILIES


def python(*words: object) -> bytes:
    return subprocess.run([sys.executable, *map(str, words)], check=True, capture_output=True, cwd=HOME).stdout


def command(line: str, name: str = "", items: int = 1) -> Contender:
    def run() -> None:
        shutil.rmtree(HOME / "out", ignore_errors=True)
        python("-c", "from scm.cli.app import main; main()", *line.split())

    return Contender(name or f"scm {line}", run, items)


def demo_model() -> scm.Model:
    made = trainer("demo").model()
    made.save(HOME / "model")
    return made


def interfaces(sizes: list[str], compiled: bool) -> Races:
    model, n = demo_model(), 50_000 if GPU else 5000
    field = [Contender("model.sample", lambda: model.sample(n), n)]
    field += [command(f"sample model --n {n} --out {out}", f"scm sample --out {out}", n) for out in ("all.npz", "out")]
    field += [Contender("scm.evaluate", lambda: scm.evaluate(model, steps=[2], n=n, features="random"), n)]
    yield (
        f"{n:,} samples of the demo",
        [*field, command(f"eval model --steps 2 --n {n} --features random", "scm eval", n)],
    )


@cache
def jpegs(n: int, side: int) -> Path:
    """A folder of `n` images, as links to one in each subfolder."""
    folder = HOME / f"images-{n}-{side}"
    for index in range(n):
        first = folder / f"{index // 10_000}/0.jpg"
        if index % 10_000:
            os.link(first, first.with_name(f"{index}.jpg"))
        else:
            first.parent.mkdir(parents=True)
            Image.effect_noise((side, side), 30).convert("RGB").save(first)
    return folder


def large_folders(sizes: list[str], compiled: bool) -> Races:
    """Each load is a new process, which reports its time and prints the most memory that it held."""
    code = """if True:
        import os, sys, time
        from scm.data import sources
        from scm.data.dataset import DataSettings
        os.utime(sys.argv[1] + "/0/0.jpg")
        began = time.perf_counter()
        sources.load(DataSettings(sys.argv[1]))
        print(time.perf_counter() - began, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])"""

    def contender(n: int) -> Contender:
        seconds: list[float] = []

        def run() -> None:
            took, kilobytes = python("-c", code, jpegs(n, 16)).split()
            seconds.append(float(took))
            print(f"{n:,} images: {float(took):.1f} s, {int(kilobytes) / 1024:.0f} MiB at most")

        return Contender(f"{n:,} JPEGs of 16 pixels", run, n, reported=seconds)

    yield "large folders", [contender(50_000), contender(500_000)]


def neighbours(sizes: list[str], compiled: bool) -> Races:
    """Each search is a new process. Its memory leaves out the data's file, whose pages the system may drop."""
    code = """if True:
        import sys, time, numpy, torch
        from scm.data.dataset import Dataset
        from scm.data.form import Form
        from scm.evaluation import neighbours
        from scm.runtime.hardware import best_device, tune_process
        tune_process()
        held = []
        class Watched(Dataset):
            def samples(self, rows):
                held.append(int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]))
                return super().samples(rows)
        data = Watched(numpy.load(sys.argv[1], mmap_mode="r"), None, Form((3, 16, 16)), "")
        began = time.perf_counter()
        neighbours.nearest(torch.randn(512, 3, 16, 16), data, numpy.arange(len(data)), data.form, 7, best_device())
        print(time.perf_counter() - began, max(held))"""

    def contender(n: int) -> Contender:
        seconds: list[float] = []
        np.save(path := HOME / f"{n}.npy", np.random.default_rng(0).integers(256, size=(n, 3, 16, 16), dtype=np.uint8))

        def run() -> None:
            took, kilobytes = python("-c", code, path).split()
            seconds.append(float(took))
            print(f"{n:,} pictures: {float(took):.1f} s, {int(kilobytes) / 1024:.0f} MiB at most")

        return Contender(f"among {n:,} pictures", run, n, reported=seconds)

    yield "the neighbours of 512 samples", [contender(100_000), contender(1_000_000)]


def shared_encoding(sizes: list[str], compiled: bool) -> Races:
    """Processes with one thread or one GPU each decode a folder and encode it, into an empty cache."""
    import diffusers

    D: Any = diffusers
    levels = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    D.AutoencoderKL(
        block_out_channels=[128 if GPU else 8] * 2, norm_num_groups=4, mid_block_add_attention=False, **levels
    ).save_pretrained(HOME / "vae")
    code = """if True:
        import sys, time, torch
        from diffusers import AutoencoderKL
        from scm.data.dataset import DataSettings
        from scm.runtime.hardware import tune_process
        from scm.training.planning import supplies
        tune_process()
        torch.set_num_threads(1)
        began = time.perf_counter()
        supplies.data(DataSettings(sys.argv[1], vae="vae"), torch.device(sys.argv[2]))
        print(time.perf_counter() - began)"""
    n = 2**14
    folder = jpegs(n, 64)

    def contender(count: int) -> Contender:
        seconds: list[float] = []

        def run() -> None:
            shutil.rmtree(os.environ["SCM_CACHE"], ignore_errors=True)
            devices = [f"cuda:{index}" if GPU else "cpu" for index in range(count)]
            with ThreadPoolExecutor(count) as pool:
                seconds.append(max(pool.map(lambda device: float(python("-c", code, folder, device)), devices)))

        return Contender(f"{count} at once", run, n, reported=seconds)

    yield "processes that share a cache", [contender(1), contender(torch.cuda.device_count() or 2)]


def loading(sizes: list[str], compiled: bool) -> Races:
    def contender(n: int, side: int, cached: bool) -> Contender:
        folder = jpegs(n, side)

        def run() -> None:
            if not cached:
                os.utime(folder / "0/0.jpg")
            sources.load(DataSettings(str(folder), size=min(64, side)))

        return Contender(f"{n:,} JPEGs of {side} pixels{', cached' * cached}", run, n)

    cases = (2000, 32, False), (20_000, 32, False), (20_000, 32, True), (200, 1024, False)
    yield "loading", [contender(*case) for case in cases]


def draws(sizes: list[str], compiled: bool) -> Races:
    built = {name: scm.timesteps.from_spec(name, tokens=256) for name in FAMILIES}
    yield "a million times", [Contender(name, lambda a=a: a.sample(10**6)) for name, a in built.items()]
    demo = trainer("demo", **{"optimizer.name": "muon"})
    field = [Contender("the demo's step", lambda: demo.step(0))]
    yield (
        "its times",
        field + [Contender(name, lambda a=built[name]: a.sample(32)) for name in ("lognormal", "qinglong")],
    )


def loops(sizes: list[str], compiled: bool) -> Races:
    for size, steps in {"demo": 200, "cifar10": 100 if GPU else 4}.items():
        recipe, own = SIZES[size]
        settings = own | {"data.source": "shapes", "init_from": None, "steps": steps, "compile": GPU}
        loss = DEFAULT if recipe == "demo" else {}  # as the recipe has it
        bare, seconds = trainer(size, steps=steps, **loss), []

        def run(recipe: str = recipe, settings: dict = settings, seconds: list = seconds) -> None:
            out = scm.train(recipe, settings, out=tempfile.mkdtemp(dir=HOME), eval={"every": 0}, preview_every=0)
            seconds.append(json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])["seconds"])
            shutil.rmtree(out)

        field = [Contender("bare steps", lambda bare=bare, steps=steps: list(map(bare.step, range(steps))))]
        yield f"{steps} steps: {size}", [*field, Contender("the loop, by its own clock", run, reported=seconds)]


WATCHED = """if True:
    import atexit, json, time
    from scm.cli.app import main
    from scm.cli.training import train
    from scm.runtime.hardware import wait_for
    from scm.training.step import Trainer
    spans, step = [], Trainer.step
    def watched(trainer, number):
        began = time.time()
        step(trainer, number)
        wait_for(trainer.device)
        spans.append((began, time.time()))
    Trainer.step = watched
    atexit.register(lambda: print(json.dumps(spans)))
    main(train)"""


def whole_runs() -> Iterator[dict[str, Any]]:
    """`train.py` with each step timed from within, so that a busy machine slows both sides of a share alike."""
    cifar = f"cifar10-sct data.source=shapes batch={SIZES['cifar10'][1]['batch']} eval.every=0 preview_every=0"
    cases = {"demo, its second stage": "demo", "cifar10-sct, one step": f"{cifar} steps=1"}
    cases["cifar10-sct, one compiled step"] = f"{cifar} steps=1 compile=true"
    for name, line in cases.items():
        for words in (line if "steps=" in line else f"{line} steps=1", line):  # the first fills the caches
            shutil.rmtree(HOME / "out", ignore_errors=True)
            began = time.time()
            spans = json.loads(python("-c", WATCHED, *words.split(), "init_from=null", "out=out"))
            ended = time.time()
        stepping = sum(end - start for start, end in spans)
        row = {"group": "whole runs", "name": name, "seconds_to_first_step": spans[0][0] - began}
        row |= {"seconds_in_steps": stepping, "seconds_from_first_step_to_exit": ended - spans[0][0]}
        yield row | {"share_in_steps": stepping / (ended - spans[0][0])}
