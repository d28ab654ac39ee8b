"""A CUDA device for machines that have none.

A tensor on it is a meta tensor that says it is on `cuda`. Its values, if the device keeps any, lie in a CPU storage
beside its own. The device raises where a real one would: on a mix of devices, a generator of the wrong one, or a wait
during a capture. It notes every other wait, and its graphs freeze Python numbers as real ones do.
"""

from .patches import simulated_cuda

__all__ = ["simulated_cuda"]
