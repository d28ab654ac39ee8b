"""`scm doctor` on a CPU. test_gpu.py has it on a card."""

import torch

from scm.training import doctor


def test_a_cpu_builds_none_of_the_networks_that_need_a_gpu(monkeypatch):
    built, build = [], doctor._trainer
    monkeypatch.setattr(
        doctor, "_trainer", lambda name, *args, **keys: built.append(name) or build(name, *args, **keys)
    )
    monkeypatch.setattr(doctor, "NETWORKS", {name: doctor.NETWORKS[name] for name in ("toy", "imagenet64-sct")})
    small, large = doctor.networks(torch.device("cpu"), compiled=False)
    assert built == ["toy"] and small["images_per_s"] > 0 and small["problem"] is None
    assert large["images_per_s"] is None and "for a GPU" in large["problem"]
