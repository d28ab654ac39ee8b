"""The checkpoint of a sharded run: a folder with a safetensors file from each process, and their hashes.

`torch.distributed.checkpoint` writes it, and reads it into any other division. Its own format would hold a pickle.
"""

import json
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from scm.runtime import processes
from scm.runtime.files import digest, file_digest, write_text

NOTES = "notes.json"
SHARD_NAME = re.compile(r"shard-[0-9]+-model-[0-9]+-of-[0-9]+\.safetensors")


def _list_shard_files(directory: Path) -> list[Path]:
    """Excludes files that the writer did not create, such as backup copies and AppleDouble files."""
    return sorted(path for path in directory.glob("*.safetensors") if SHARD_NAME.fullmatch(path.name))


def _hashes(folder: Path, notes: str) -> str:
    files = _list_shard_files(folder)
    own = {path.name: file_digest(path) for path in files[processes.rank() :: processes.count()]}
    return digest(notes, sorted(item for some in processes.gather(own) for item in some.items()))


def _with_an_axis(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Views. FSDP has given one to each scalar weight."""
    return {name: x if x.ndim else x[None] for name, x in tensors.items()}


def write(folder: Path, tensors: Mapping[str, Tensor], notes: str) -> None:
    """The folder has its name only once it is wholly on disk."""
    from torch.distributed import checkpoint

    partial = folder.with_name(f".partial-{folder.name}")
    writer = checkpoint.HuggingFaceStorageWriter(str(partial), save_distributed=True)
    try:
        checkpoint.save(_with_an_axis(tensors), storage_writer=writer, process_group=processes.hosts())
    except checkpoint.CheckpointException as error:  # which every process gets, with the causes of all
        raise next(iter(error.failures.values()))[0] from None
    checksum = _hashes(partial, notes)
    if not processes.rank():
        write_text(partial / NOTES, json.dumps({"notes": notes, "checksum": checksum}))
        partial.rename(folder)


class Shards:
    def __init__(self, folder: Path) -> None:
        from torch.distributed import checkpoint

        stored = json.loads((folder / NOTES).read_text(encoding="utf-8"))
        self.notes: str = stored["notes"]
        self.sound = stored["checksum"] == _hashes(folder, self.notes)
        self.reader = checkpoint.HuggingFaceStorageReader(str(folder))
        # The reader would otherwise parse every `*.safetensors` file that its file system lists.
        self.reader.fs.ls = lambda path: list(map(str, _list_shard_files(folder)))  # type: ignore[method-assign]

    def keys(self) -> Any:
        return self.reader.read_metadata().state_dict_metadata.keys()

    def fill(self, views: Mapping[str, Tensor]) -> None:
        """Each process reads its own parts."""
        from torch.distributed import checkpoint

        with warnings.catch_warnings(action="ignore"):  # that it takes this process to be alone
            checkpoint.load(_with_an_axis(views), storage_reader=self.reader, no_dist=True)
