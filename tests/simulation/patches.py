"""`torch.cuda`, accelerate and Triton, as they would answer with the simulated device in the machine."""

import tempfile
import time
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch._dynamo  # which must be imported before the patches
from triton.runtime.jit import JITFunction

from scm.runtime import processes
from scm.tangent import attention, norm, trial

from .device import Generator, Gpu, Renaming, is_meta


@contextmanager
def simulated_cuda(*, values=True, index=0, capability=90, processors=132, gib=80, taken_gib=0):
    """With `values`, each kernel's twin computes in its place. Without, the first of its tilings is launched, and
    `gpu.on_launch` sees that. `taken_gib` is the memory that other programs hold."""
    gpu = Gpu(index, values)
    gpu.on_launch = lambda kernel, grid, args, options: None
    major, minor = divmod(capability, 10)
    card = SimpleNamespace(
        name="Simulated", major=major, minor=minor, multi_processor_count=processors, total_memory=int(gib * 2**30)
    )
    patches = _tensors(gpu) | _cuda(gpu, card, int(taken_gib * 2**30)) | _graphs(gpu) | _ours(gpu)
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(JITFunction, "run", _launcher(gpu)))
        for name, value in patches.items():
            stack.enter_context(mock.patch(name, value))
        verdicts = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(mock.patch("scm.tangent.choice.cache_folder", lambda name: Path(verdicts)))
        stack.enter_context(Renaming(gpu))
        yield stack.enter_context(gpu)


def _tensors(gpu):
    def disguised(name, value):
        true = getattr(torch._C.TensorBase, name)
        return property(lambda x: value if is_meta(x) and not gpu.inside else true.__get__(x))

    def pinned(x):
        assert not is_meta(x), "only a CPU tensor can be pinned"
        x = x.clone()
        x.untyped_storage().pinned = True
        return x

    return {
        "torch.Tensor.device": disguised("device", gpu.device),
        "torch.Tensor.is_cuda": disguised("is_cuda", True),
        "torch.Tensor.is_meta": disguised("is_meta", False),
        "torch.Tensor.pin_memory": pinned,
        "torch.Generator": Generator,
    }


def _cuda(gpu, card, taken):
    @contextmanager
    def current(device):
        index = device if isinstance(device, int) else torch.device(device).index
        before, gpu.current = gpu.current, gpu.current if index is None else index
        try:
            yield
        finally:
            gpu.current = before

    class Event:
        def __init__(self, enable_timing):
            self.time = None

        def record(self):
            self.time = time.perf_counter()

        def synchronize(self):
            gpu.wait("an event")

        def elapsed_time(self, end):
            return 1000 * (end.time - self.time)

    answers = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "init": lambda: None,
        "_lazy_init": lambda: None,
        "_sleep": lambda cycles: None,
        "empty_cache": lambda: None,
        "current_device": lambda: gpu.current,
        "device": current,
        "device_of": lambda x: current(x.device) if is_meta(x) and not gpu.inside else current(gpu.device),
        "synchronize": lambda device=None: gpu.wait("synchronize"),
        "Event": Event,
        "get_device_properties": lambda device=None: card,
        "is_bf16_supported": lambda including_emulation=True: True,
        "mem_get_info": lambda device=None: (card.total_memory - taken - gpu.allocated(), card.total_memory),
        "memory_allocated": lambda device=None: gpu.allocated(),
        "memory_reserved": lambda device=None: gpu.allocated(),
        "get_rng_state": lambda device: gpu.generator.get_state(),
        "set_rng_state": lambda state, device: gpu.generator.set_state(state),
        "default_generators": (gpu.generator,) * (1 + gpu.device.index),
        "amp.common.amp_definitely_not_available": lambda: False,
    }
    return {f"torch.cuda.{name}": value for name, value in answers.items()}


def _graphs(gpu):
    class Graph:
        def replay(self):
            gpu.replay(self.recording)

    @contextmanager
    def capture(graph, pool, stream, capture_error_mode):
        gpu.recording = graph.recording = []
        state = gpu.generator.get_state()
        try:
            yield
        finally:
            gpu.recording = None
            gpu.generator.set_state(state)

    return {
        "torch.cuda.CUDAGraph": Graph,
        "torch.cuda.graph": capture,
        "torch.cuda.graph_pool_handle": lambda: None,
        "torch.optim.Optimizer._accelerator_graph_capture_health_check": lambda optimizer: None,
        "torch.cuda.Stream": type("Stream", (), {"__init__": lambda self, device: None}),
        "torch.cuda.stream": lambda stream: nullcontext(),
        "torch.cuda.get_sync_debug_mode": lambda: gpu.forbids_waits and "error",
        "torch.cuda.set_sync_debug_mode": lambda mode: setattr(gpu, "forbids_waits", mode == "error"),
    }


def _launcher(gpu):
    def launch(kernel, *args, grid, warmup, **options):
        assert gpu.current == gpu.device.index, "Triton launches on the current device, and the tensors are on another"
        assert all(is_meta(x) for x in args if isinstance(x, torch.Tensor)), "a kernel is given a CPU tensor"
        gpu.on_launch(kernel, grid, args, options)

    launch.real = JITFunction.run
    return launch


def _ours(gpu):
    start = processes.accelerator

    class OnDevice:
        """accelerate's own, which started on the CPU."""

        def __init__(self, **options):
            with mock.patch("torch.cuda.is_available", lambda: False):
                self.real, self.device = start(**options), gpu.device

        def __getattr__(self, name):
            return getattr(self.real, name)

    def first_tiling(name, candidates, *_):
        return trial.Verdict(name, "", next(map(list, candidates), None))

    def tied(work, device):
        """A trial would race the twin against itself, dozens of times. At a tie, the first tiling wins."""
        work()
        return 1e-3

    patches = {"scm.runtime.processes.accelerator": OnDevice, "scm.tangent.choice.verdicts": {}}
    patches |= {"scm.tangent.compiling.faults": {}, "torch.compile": lambda function, **_: function}
    patches |= {"scm.models.compiled_sampler._trace_and_compile": lambda function, inputs: function}
    patches |= {"scm.tangent.compiling.compiled_version": lambda function: function}
    if not gpu.values:
        patches["scm.tangent.proof._prove"] = lambda *_: None
        return patches | {"scm.tangent.trial.judge": first_tiling, "scm.tangent.compiling._fault": lambda *_: None}
    return patches | {
        "scm.tangent.trial.device_seconds": tied,
        "scm.tangent.fused_norm.launch": lambda tiling, *args: norm.twin(*args),
        "scm.tangent.fused_attention.launch": lambda tiling, *args: attention.twin(*args),
    }
