"""Content digests of a pipeline's components. They do not depend on its location or on the library that saved it."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from scm.runtime import pretrained
from scm.runtime.files import cache_folder, digest, file_digest, write_text

CONFIG_FILES = "config.json", "scheduler_config.json", "tokenizer_config.json", "special_tokens_map.json"
VOCABULARY_FILES = "tokenizer.json added_tokens.json vocab.json vocab.txt merges.txt spiece.model tokenizer.model"
IGNORED_KEYS = {"_diffusers_version", "transformers_version", "requires_safety_checker", *pretrained.PATH_KEYS}
MIN_CACHED_BYTES = 2**26  # of a file whose digest is cached


def compute_component_digest(directory: Path, include_weights: bool) -> str:
    """Of the files that loading reads."""
    configs = [path for name in CONFIG_FILES if (path := directory / name).is_file()]
    files = [path for name in VOCABULARY_FILES.split() if (path := directory / name).is_file()]
    if include_weights and pretrained.has_weights(directory):
        files += pretrained.files(directory)
    config_digests = [compute_config_digest(json.loads(path.read_text(encoding="utf-8-sig"))) for path in configs]
    return digest(config_digests, compute_files_digest(files))


def compute_config_digest(config: Mapping[str, Any]) -> str:
    return digest(json.dumps({key: config[key] for key in config.keys() - IGNORED_KEYS}, sort_keys=True))


def compute_files_digest(paths: Iterable[Path]) -> str:
    return digest(*map(_get_file_digest, paths))


def _get_file_digest(path: Path) -> str:
    """A large file is hashed again only after its size or timestamps change."""
    status = path.stat()
    if status.st_size >= MIN_CACHED_BYTES:
        with suppress(OSError):  # a read-only cache must not prevent loading
            key = digest(str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            entry = cache_folder("digests") / key
            if not entry.exists():
                write_text(entry, file_digest(path))
            return entry.read_text(encoding="utf-8")
    return file_digest(path)
