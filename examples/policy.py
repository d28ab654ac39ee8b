"""A policy that steers round an obstacle: python examples/policy.py

An observation is a start and a goal, and its actions are 16 steps of 7 joints. Each has two right answers, to the left
and to the right, whose mean would hit the obstacle.
"""

import numpy as np

import scm

LEFT = 0.7  # the share of the demonstrations that go that way
STEPS = 16
JOINTS = np.random.RandomState(0).randn(2, 7) * [1, 1, 0.5, 0.2, 2, 0.1, 5]  # from a place to the joints' angles


def path(observations: np.ndarray, side: np.ndarray) -> np.ndarray:
    """N x 16 x 7, for observations of N x 4 and sides of -1 or 1."""
    start, goal = observations[:, None, :2], observations[:, None, 2:]
    time = np.linspace(0, 1, STEPS)[:, None]
    across = (goal - start)[..., ::-1] * [-1, 1]
    return (start + time * (goal - start) + 0.3 * side[:, None, None] * np.sin(np.pi * time) * across) @ JOINTS


def observations(count: int, seed: int) -> np.ndarray:
    return np.random.RandomState(seed).uniform(-0.5, 0.5, (count, 4)) + [-1, 0, 1, 0]


def demonstrations(count: int) -> dict[str, np.ndarray]:
    rng = np.random.RandomState(1)
    seen = observations(count, 2)
    sides = np.where(rng.rand(count) < LEFT, 1, -1) * rng.normal(1, 0.05, count)
    return {"x": path(seen, sides), "cond": seen}


def sides_of(actions: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """How far each swerves: 1 to the left, and -1 to the right."""
    straight, left = (path(seen, np.full(len(seen), side)) for side in (0, 1))
    return ((actions - straight) * (left - straight)).sum((1, 2)) / np.square(left - straight).sum((1, 2))


if __name__ == "__main__":
    np.savez("demonstrations.npz", **demonstrations(20_000))
    scm.train("policy", {"data.source": "demonstrations.npz"}, out="runs/policy")
    seen = observations(2000, 3)
    sides = sides_of(scm.load("runs/policy").sample(cond=seen).numpy(), seen)
    print(
        f"Left {(sides > 0.5).mean():.1%}, right {(sides < -0.5).mean():.1%}, between {(abs(sides) < 0.5).mean():.1%}"
    )
