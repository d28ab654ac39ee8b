"""Read the pickle of an EDM or EDM2 snapshot as data.

NVIDIA's loader executes source code that is stored in the file. Here each global that the pickle may name maps to a
function of this module or to a dictionary, so a layer becomes a `Record` of its class name and its attributes.
"""

import io
import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scm.errors import explained, require

SUFFIXES = ".pkl", ".pt"  # `.pt` is NVIDIA's training state, which gets its own error message
NUMBER_TYPES = "f2", "f4", "f8", "i4", "i8"
STORAGE_TYPES = {
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.FloatStorage": torch.float32,
    "torch.DoubleStorage": torch.float64,
}
FOREIGN_HEADERS = {
    b"PK": "it is a torch.save archive, such as training-state-*.pt: give a network-snapshot-*.pkl",
    b"version https://git-lfs": "it is a Git LFS pointer: fetch the file with `git lfs pull`",
    b"<": "it is an HTML or XML page: download the file again",
}


def is_edm_snapshot(source: str | Path) -> bool:
    """By its suffix, so the file need not exist."""
    path = Path(source).expanduser()
    return path.suffix.lower() in SUFFIXES and not path.is_dir()


class Record:
    """A pickled object. `attributes` includes the parameters, buffers and submodules of a `torch.nn.Module`."""

    class_name = "ModuleDict"  # the only class that is pickled without its source
    attributes: dict[str, Any]
    children: dict[str, "Record"]

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.children = {name: child for name, child in state.get("_modules", {}).items() if child is not None}
        self.attributes = {**state, **state.get("_parameters", {}), **state.get("_buffers", {}), **self.children}

    def __getitem__(self, name: str) -> Any:
        if name not in self.attributes:
            raise ValueError(f"its {self.class_name} has no attribute {name}")
        return self.attributes[name]

    def get(self, name: str) -> Any:
        return self.attributes.get(name)


def _rebuild_record(metadata: dict[str, Any]) -> Record:
    record = Record()
    record.class_name = str(metadata["class_name"])
    record.__setstate__(metadata["state"] or {})  # an object without attributes has the state None
    return record


class _StorageUnpickler(pickle.Unpickler):
    """Returns a storage's persistent ID, ("storage", dtype, key, device, element count, ...), in place of it."""

    def find_class(self, module: str, name: str) -> Any:
        return _look_up_global(STORAGE_TYPES, module, name)

    def persistent_load(self, persistent_id: Any) -> Any:
        return persistent_id


def _load_storage(content: bytes) -> Tensor:
    """A storage as a 1-D tensor. `content` is in the legacy format of `torch.save`, which `weights_only` may refuse.

    Five pickles (magic number, version, system information, storage, keys) precede an 8-byte count and the elements.
    """
    stream = io.BytesIO(content)
    pickles = [_StorageUnpickler(stream).load() for _ in range(5)]
    _, dtype, _, _, element_count, *_ = pickles[3]
    elements = bytearray(memoryview(content)[stream.tell() + 8 :])
    return torch.frombuffer(elements, dtype=dtype, count=element_count)


def _rebuild_tensor(storage: Tensor, offset: int, size: tuple[int, ...], stride: tuple[int, ...], *_: Any) -> Tensor:
    return storage.as_strided(size, stride, offset)


def _rebuild_parameter(tensor: Tensor, *_: Any) -> Tensor:
    return tensor


class _NumberType:
    """Replaces `numpy.dtype`, whose object type would let an array hold pointers."""

    def __init__(self, code: str, *_: Any) -> None:
        if code not in NUMBER_TYPES:
            raise pickle.UnpicklingError(f"it holds a NumPy value of the type {code!r}")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _NumberList(list[float]):
    """Replaces `numpy.ndarray`, as a flat list."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *_, number_type, _, content = state
        self.extend(_decode_numbers(content, number_type))


def _decode_numbers(content: bytes, number_type: _NumberType, *_: Any) -> list[float]:
    return np.frombuffer(content, number_type.dtype).tolist()


ALLOWED_GLOBALS: dict[str, Any] = {
    "torch_utils.persistence._reconstruct_persistent_obj": _rebuild_record,
    "dnnlib.util.EasyDict": dict,
    "builtins.set": set,  # in pickle protocol 3
    "collections.OrderedDict": OrderedDict,
    "torch.nn.modules.container.ModuleDict": Record,
    "torch.storage._load_from_bytes": _load_storage,
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    "torch._utils._rebuild_parameter": _rebuild_parameter,
    "numpy.dtype": _NumberType,
    "numpy.ndarray": _NumberList,
    "numpy.core.multiarray._reconstruct": lambda *_: _NumberList(),
    "numpy.core.multiarray.scalar": lambda number_type, content: _decode_numbers(content, number_type)[0],
    "numpy.core.numeric._frombuffer": _decode_numbers,  # an array in pickle protocol 5
}


def _look_up_global(allowed: dict[str, Any], module: str, name: str) -> Any:
    qualified_name = f"{module}.{name}"
    key = qualified_name.replace("numpy._core.", "numpy.core.")  # renamed in NumPy 2
    if key not in allowed:
        raise pickle.UnpicklingError(f"it names the global {qualified_name!r}, which is not allowed")
    return allowed[key]


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _look_up_global(ALLOWED_GLOBALS, module, name)


def read_snapshot(path: Path) -> dict[str, Any]:
    """The pickled dictionary. Its entry `ema` is the network's `Record`."""
    context = f"cannot read {path} as an EDM or EDM2 snapshot"
    with explained(context, Exception), path.open("rb") as file:
        header = file.peek(64)
        for prefix, problem in FOREIGN_HEADERS.items():
            require(not header.lstrip().startswith(prefix), f"{context}: {problem}")
        require(header.startswith(pickle.PROTO), f"{context}: it is {'not a pickle' if header else 'empty'}")
        try:
            content = _RestrictedUnpickler(file).load()
        except (EOFError, pickle.UnpicklingError) as error:
            is_truncated = isinstance(error, EOFError) or "truncated" in str(error)
            require(not is_truncated, f"{context}: it is truncated: download the file again")
            raise
    has_network = isinstance(content, dict) and isinstance(content.get("ema"), Record)
    require(has_network, f"{context}: it has no network under the key 'ema'")
    return content
