"""The switch that lets the Triton kernels serve. Where they may, `choice.py` decides."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from torch import Tensor

INSTALLED = find_spec("triton") is not None
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"  # Triton then runs on a CPU, for tests
_enabled = True


def serve(x: Tensor) -> bool:
    return INSTALLED and _enabled and (x.is_cuda or INTERPRETED) and x.element_size() <= 4 and not x.is_meta


@contextmanager
def allowed(allow: bool) -> Iterator[None]:
    global _enabled
    before = _enabled
    _enabled = _enabled and allow
    try:
        yield
    finally:
        _enabled = before
