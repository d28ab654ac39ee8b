"""Timings against a plain PyTorch baseline: `python -m benchmarks`."""

from scm.runtime.openmp import limit_spin_waiting

limit_spin_waiting()  # as the commands do, before torch loads
