"""How PyTorch's CPU threads wait. This module does not import torch, since OpenMP reads its settings as it loads."""

import os

SPIN_COUNT = 300  # a few microseconds; GNU OpenMP's default of 300,000 is several milliseconds


def limit_spin_waiting() -> None:
    """Make an idle thread sleep soon, unless the environment sets a policy.

    On a busy machine, a spinning thread uses up its time slice while the thread that it waits for is not scheduled.
    Unlike a lower thread count, this changes no result.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(SPIN_COUNT))
