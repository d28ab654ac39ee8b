"""Random numbers as functions of their purpose and place, never of what was drawn before."""

import hashlib
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

NOISE_AT_ONCE = 2**19  # values; a micro-batch draws at most twice this many beyond its own


def seed_of(*key: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest()) >> 1


def generator(*key: object, device: torch.device | str = "cpu") -> torch.Generator:
    return torch.Generator(device).manual_seed(seed_of(*key))


def in_seeded_order(index: np.ndarray, n: int, seed: int) -> np.ndarray:
    """`n` of `index`, of which none is repeated before all have come."""
    return np.resize(index[torch.randperm(len(index), generator=generator("prompts", seed)).numpy()], n)


def global_generator(device: torch.device) -> torch.Generator:
    """The one that dropout and initialisation use."""
    if device.type == "cuda":
        torch.cuda.init()
        return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]
    return torch.mps._get_default_mps_generator() if device.type == "mps" else torch.default_generator


@contextmanager
def forked(device: torch.device) -> Iterator[torch.Generator]:
    """Restore the global generator of `device` on the way out."""
    source = global_generator(device)
    state = source.get_state()
    try:
        yield source
    finally:
        source.set_state(state)


@contextmanager
def seeded(device: torch.device, *key: object) -> Iterator[None]:
    with forked(device) as source:
        source.manual_seed(seed_of(*key))
        yield


class Draws:
    """All that differs from one step to the next. Random numbers are those of the global batch, cut to `rows`, so
    the number of devices and micro-batches does not change what is learned."""

    def __init__(self, seed: int, step: int, batch: int, rows: slice = slice(None)) -> None:
        self.key = (seed, step)
        self.step = step
        self.batch = batch
        self.rows = rows
        self.first, self.last, _ = rows.indices(batch)
        self.count = self.last - self.first

    def given(self, make: "Make", like: Tensor) -> Tensor:
        """`make(draws)` on the device of `like` and, unless it is whole numbers or flags, in its type.

        Whatever varies by step must enter it here, and `make` must take it from its own argument: a step that is
        replayed as a CUDA graph calls nothing but `make` again.
        """
        value = make(self)
        if not isinstance(value, Tensor):
            return like.new_full((), value)
        return send(value.to(like.dtype) if value.is_floating_point() else value, like.device)

    def uniform(self, purpose: str) -> Tensor:
        """One float64 on the CPU for each row: one from each of `batch` equal strata of (0, 1), shuffled."""
        return stratified(self.batch, generator(*self.key, purpose))[self.rows]

    def normal(self, purpose: str, like: Tensor) -> Tensor:
        """Unit normal noise for each row."""
        if like.is_meta:
            return torch.empty_like(like)
        shape = like.shape[1:]
        dtype = like.dtype
        device = like.device
        size = max(1, NOISE_AT_ONCE // shape.numel())  # rows that share a generator

        def make(draws: Draws) -> Tensor:
            parts = []
            for first in range(draws.first // size * size, draws.last, size):
                source = generator(*draws.key, f"{purpose} {first}" if first else purpose, device=device)
                rows = min(size, draws.batch - first)
                parts.append(torch.randn(rows, *shape, generator=source, device=device, dtype=dtype))
            return (parts[0] if len(parts) == 1 else torch.cat(parts))[draws.first % size :][: draws.count]

        return self.given(make, like)


Make = Callable[[Draws], Tensor | float]


def stratified(n: int, source: torch.Generator | None = None) -> Tensor:
    within = torch.rand(n, generator=source, dtype=torch.float64, device="cpu")
    return (torch.randperm(n, generator=source, device="cpu") + within) / n


def indexed_noise(key: object, rows: range, shape: tuple[int, ...]) -> Tensor:
    """Unit normal samples, of which number `i` depends on `key` and `i` alone."""
    size = max(1, 4096 // math.prod(shape))  # small samples share a generator
    chunks = range(rows.start // size, (rows.stop - 1) // size + 1)
    repeats = _repeated_seeds(key, 1 << chunks[-1].bit_length()) if chunks[-1] else frozenset()

    def noise(chunk: int) -> Tensor:
        if chunk in repeats:
            return torch.from_numpy(
                np.random.default_rng(seed_of(key, chunk)).standard_normal((size, *shape), np.float32)
            )
        return torch.randn(size, *shape, generator=generator(key, chunk))

    return torch.cat([noise(chunk) for chunk in chunks])[rows.start % size :][: len(rows)]


@lru_cache(2**14)
def _repeated_seeds(key: object, chunks: int) -> frozenset[int]:
    """The chunks that would get an earlier one's noise, since torch's CPU generator keeps only 32 bits of a seed."""
    kept = np.array([seed_of(key, chunk) % 2**32 for chunk in range(chunks)])
    return frozenset(np.delete(np.arange(chunks), np.unique(kept, return_index=True)[1]).tolist())


def send(values: Tensor, device: torch.device) -> Tensor:
    """Copy from the host without waiting for the device."""
    if values.is_cpu and device.type == "cuda":
        return values.pin_memory().to(device, non_blocking=True)
    return values.to(device)
