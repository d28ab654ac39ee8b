"""A smaller skip connection.

F = 0 is the velocity for Gaussian data of spread sd. Where real data is flat, the network must then cancel the noise
that cos t x_t lets through, and what it misses is grain. So F starts from the velocity for a smaller spread.
"""

from scm.nets.embedding import time_and_gap
from scm.tangent import pair
from scm.tangent.pair import Pair
from scm.trigflow import per_sample


def with_skip(output: Pair, x: Pair, t: Pair, k: float) -> Pair:
    """F = (1 - k^2) sin t cos t x / n + output / sqrt(n), for n = k^2 cos^2 t + sin^2 t and k = `net.skip` / sd."""
    if k == 1:
        return output
    t = time_and_gap(t)[0].map(lambda t: per_sample(t, x.value))
    cos, sin = pair.cos(t), pair.sin(t)
    root = pair.rsqrt(cos * cos * k**2 + sin * sin)
    return x * (sin * cos * root * root * (1 - k**2)) + output * root
