"""Capturing a function as a CUDA graph."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from scm.runtime.randomness import global_generator


def capture_graph[T](
    warm_up: Callable[[], Any], function: Callable[[], T], device: torch.device, pool: Any = None
) -> tuple[torch.cuda.CUDAGraph, T]:
    """Run `warm_up` on a side stream, then capture `function`. Each replay overwrites the tensors that it returned."""
    graph = torch.cuda.CUDAGraph()
    generator = global_generator(device)
    generator_state = generator.clone_state()
    torch.cuda.synchronize(device)
    with torch.cuda.device(device), torch.cuda.stream(stream := torch.cuda.Stream(device)):
        with forbid_synchronization():  # it would invalidate the capture, so it must raise before that starts
            warm_up()
        try:
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                return graph, function()
        except Exception:
            generator.graphsafe_set_state(generator_state)  # a failed capture can leave it marked as capturing
            raise


@contextmanager
def forbid_synchronization() -> Iterator[None]:
    """Raise `RuntimeError` in any operation that makes the host wait for the GPU."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)
