"""Operations on the simulated device."""

import traceback
import weakref
from contextlib import contextmanager

import torch
from torch._library.custom_ops import OPDEFS
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from scm.tangent import probing
from scm.training.planning.imagined import PRODUCTS, cast, run_fused_attention, shaped

aten, META, CPU = torch.ops.aten, torch.device("meta"), torch.device("cpu")
MAY_MIX = {aten.copy_.default, aten.index.Tensor, aten.index_put_.default}  # but they wait
SHAPED_BY_VALUES = {aten.nonzero.default, aten.masked_select.default, aten.bincount.default, aten.equal.default}
WITHOUT_VALUES = {aten._unsafe_view.default, aten._efficientzerotensor.default}  # of their own
AUTOCAST = {*PRODUCTS, torch.nn.functional.scaled_dot_product_attention}
ACCUMULATING = {aten.convolution, aten.convolution_backward, aten.mm, aten.bmm, aten.addmm}
CpuGenerator = torch.Generator


def is_meta(x):
    return isinstance(x, torch.Tensor) and torch._C.TensorBase.is_meta.__get__(x)


class Generator(CpuGenerator):
    """`torch.Generator`, which here takes `cuda` too."""

    def __new__(cls, device="cpu"):
        made = super().__new__(cls, "cpu")
        made.on_gpu = torch.device(device).type == "cuda"
        return made

    def __init__(self, device="cpu"):
        pass

    def graphsafe_set_state(self, other):
        self.set_state(other.get_state())


class Renaming(TorchFunctionMode):
    """Turns `cuda` into `meta` in every call from Python."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def renamed(self, x):
        if isinstance(x, str) and x.partition(":")[0] == "cuda":
            x = torch.device(x)
        if not (isinstance(x, torch.device) and x.type == "cuda"):
            return x
        index = self.gpu.current if x.index is None else x.index
        assert index == self.gpu.device.index, f"a tensor is asked for on cuda:{index}, not on {self.gpu.device}"
        return META

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if self.gpu.inside or func in (torch.device, torch._C._nn._parse_to):
            return func(*args, **kwargs)
        if func in AUTOCAST and torch.is_autocast_enabled("cuda") and is_meta(args[0]):
            args = probing.mapped(cast, args)
        if func is torch.nn.functional.scaled_dot_product_attention and not self.gpu.values:
            return run_fused_attention(*args, **kwargs)  # the meta device would decompose it, as no GPU does
        if func is torch.Tensor.tolist and is_meta(args[0]):
            return args[0].cpu().tolist()
        if func is torch.Tensor.to or (args and isinstance(args[0], torch.device)):
            args = [self.renamed(x) for x in args]
        if "device" in kwargs:
            kwargs = kwargs | {"device": self.renamed(kwargs["device"])}
        # These fill their tensor out of the dispatcher's sight.
        if func is torch.Tensor.new_tensor and is_meta(args[0]):
            return torch.tensor(args[1], dtype=args[0].dtype).to(META)
        if func in (torch.tensor, torch.as_tensor) and kwargs.get("device") == META:
            return func(*args, **kwargs | {"device": None}).to(META)
        if (source := kwargs.get("generator")) is not None:
            there = kwargs.get("device") == META or any(map(is_meta, args))
            assert getattr(source, "on_gpu", False) == there, f"{func}: the generator is on the wrong device"
            with self.gpu.drawing_from(source):
                return func(*args, **kwargs)
        return func(*args, **kwargs)


class Gpu(TorchDispatchMode):
    def __init__(self, index, values):
        super().__init__()
        self.device, self.current, self.values = torch.device("cuda", index), 0, values
        self.waits = []  # where the host waited for the device
        self.forbids_waits, self.recording, self.inside = False, None, False
        self.generator, self.explicit_generator = Generator("cuda"), False
        self.storages = weakref.WeakSet()
        self.watch = lambda func, args, kwargs, out: None

    def allocated(self):
        return sum(storage.nbytes() for storage in self.storages)

    def wait(self, why):
        frames = [frame for frame in traceback.extract_stack() if "/scm/" in frame.filename]
        where = f"{frames[-1].filename.rpartition('/scm/')[2]}: {frames[-1].name}" if frames else "outside"
        if self.forbids_waits or self.recording is not None:
            raise RuntimeError(f"{where} waits for the device ({why})")
        self.waits.append(f"{where} ({why})")

    @contextmanager
    def drawing_from(self, source):
        self.explicit_generator = True
        try:
            yield
        finally:
            self.explicit_generator = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.namespace == "scm":  # the launcher itself, where a meta tensor would get the shapes alone
            with self:
                return OPDEFS[func.name()]._init_fn(*args, **kwargs)
        tensors = probing.tensors((args, kwargs))
        target, there = kwargs.get("device"), any(map(is_meta, tensors))
        arrives = target is not None and target.type != "cpu"
        if not there and not arrives:
            return func(*args, **kwargs)
        if arrives:
            kwargs = kwargs | {"device": META}
        leaves = func is aten._local_scalar_dense.default or (target is not None and not arrives)
        self.check(func, args, kwargs, tensors, there, leaves)
        inside, self.inside = self.inside, True  # torch's own Python functions must see the truth
        try:
            with torch._C.DisableTorchFunction():
                if func.is_view or torch.Tag.inplace_view in func.tags or func in WITHOUT_VALUES:
                    return func(*args, **kwargs)
                out = (self.computed if self.values else self.imagined)(func, args, kwargs, leaves)
        finally:
            self.inside = inside
        self.storages.update(x.untyped_storage() for x in probing.tensors(out) if is_meta(x))
        self.watch(func, args, kwargs, out)
        return out

    def check(self, func, args, kwargs, tensors, there, leaves):
        masked = func is aten.index.Tensor and any(x.dtype == torch.bool for x in tensors[1:])
        if func is aten.avg_pool2d_backward.default and args[1].stride(1) == 1:
            assert not any(args[4]), "on a card, torch 2.11 shifts the gradient of a padded channels-last pool"
        if leaves and func in (aten._local_scalar_dense.default, aten._to_copy.default):
            self.wait("a copy to the host")
        elif func in SHAPED_BY_VALUES or masked:
            self.wait(str(func))
        elif func is aten._to_copy.default and not there:
            assert self.recording is None, "a graph would copy from the same host memory at every replay"
            if not (kwargs.get("non_blocking") and getattr(args[0].untyped_storage(), "pinned", False)):
                self.wait("a blocking copy from the host")
        elif there and any(not is_meta(x) and x.ndim for x in tensors):
            assert func in MAY_MIX, f"{func} mixes CPU and CUDA tensors"
            self.wait("a blocking copy")

    def imagined(self, func, args, kwargs, leaves):
        """Shapes alone."""
        if func is aten._local_scalar_dense.default:
            return args[0].new_ones((), device=CPU).item()
        if leaves and func is aten._to_copy.default:
            return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        out = shaped(func, args, kwargs) if func._schema.returns else None
        convolves = func in (aten.convolution.default, aten.convolution_backward.default)
        if convolves and args[1 if func is aten.convolution.default else 2].stride(1) == 1:  # as cuDNN lays them out
            out = probing.mapped(lambda x: x if x.ndim != 4 else _channels_last(x), out)
        return out

    def computed(self, func, args, kwargs, leaves):
        """Run on the CPU, on the values behind the tensors."""
        real_args, real_kwargs = probing.mapped(_real, (args, kwargs))
        if "device" in kwargs:
            real_kwargs["device"] = CPU
        draws = torch.Tag.nondeterministic_seeded in func.tags and not self.explicit_generator
        before = [x.clone() for x in _written(func, real_args)] if self.recording is not None else []
        offset = self.generator.get_state().numpy().tobytes() if draws else None
        out = self.run(func, real_args, real_kwargs, draws)
        if self.recording is not None:
            self.recording.append((func, real_args, real_kwargs, offset, out))
            for x, old in zip(_written(func, real_args), before):  # a capture runs nothing
                x.copy_(old)
        if leaves:
            return out
        given = dict(zip(map(id, probing.tensors((real_args, real_kwargs))), probing.tensors((args, kwargs))))
        return probing.mapped(lambda x: given[id(x)] if id(x) in given else _disguised(x), out)

    def run(self, func, args, kwargs, draws):
        if func.overloadpacket in ACCUMULATING and (half := args[0].dtype).itemsize == 2:
            # A card sums in fp32 and rounds once. So does a CPU, but without half precision of its own it takes ages.
            assert all(x.dtype == half for x in args if isinstance(x, torch.Tensor)), f"{func} mixes dtypes"
            out = func(*probing.mapped(torch.Tensor.float, args), **kwargs)
            return probing.mapped(lambda x: x.to(half), out)
        if not draws:
            return func(*args, **kwargs)
        host = torch.default_generator.get_state()
        torch.default_generator.set_state(self.generator.get_state())
        out = func(*args, **kwargs)
        self.generator.set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(host)
        return out

    def replay(self, recording):
        with torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes():
            states = {}  # where the capture set the generator back, the replay does
            for func, args, kwargs, offset, out in recording:
                if draws := offset is not None:
                    self.generator.set_state(states.setdefault(offset, self.generator.get_state()))
                for old, new in zip(probing.tensors(out), probing.tensors(self.run(func, args, kwargs, draws))):
                    if old is not new:
                        old.copy_(new)


def _channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def _written(func, args):
    changed = [x for x, schema in zip(args, func._schema.arguments) if schema.alias_info and schema.alias_info.is_write]
    return probing.tensors(changed)


def _real(x):
    if not is_meta(x):
        return x
    storage = x.untyped_storage()
    if not hasattr(storage, "values"):
        storage.values = torch.UntypedStorage(storage.nbytes()).fill_(0)
    return torch.empty(0, dtype=x.dtype).set_(storage.values, x.storage_offset(), x.shape, x.stride())


def _disguised(real):
    storage = torch.UntypedStorage(real.untyped_storage().nbytes(), device=META)
    storage.values = real.untyped_storage()
    return torch.empty(0, dtype=real.dtype, device=META).set_(storage, real.storage_offset(), real.shape, real.stride())
