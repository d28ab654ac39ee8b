"""Where a model's local base pipeline is.

A model directory is made to be shared, so its `config.json` identifies the pipeline by digests and holds no path. The
path is in the `run.json` of the enclosing run and, for a model outside its run, in an index in the cache.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from scm.errors import UserError
from scm.models import standing
from scm.pipelines.base import INDEX, Lineage
from scm.runtime.files import cache_folder, digest, write_text


def strip_location(lineage: Lineage) -> Lineage:
    """Return `lineage` as `config.json` stores it, and record the path in the cache."""
    if lineage.revision:
        return lineage
    if not lineage.digest:
        lineage = lineage.record_digests()
    with suppress(OSError):  # a read-only cache must not prevent saving
        write_text(_get_index_entry(lineage), lineage.source)
    return replace(lineage, source="")


def restore_location(lineage: Lineage, model_directory: Path) -> Lineage:
    """Invert `strip_location`. A `source` in `config.json`, which a user may enter, is tried first."""
    entered = [model_directory / Path(lineage.source).expanduser(), Path(lineage.source)] if lineage.source else []
    return find_base(lineage, entered, model_directory.absolute().parent)


def find_base(lineage: Lineage, preferred: Iterable[Path], run_directory: Path) -> Lineage:
    """Set `source` to the first known path whose content matches.

    If none matches, it is the first that holds a pipeline, or else the first, so that the error can name a path.
    """
    if lineage.revision:
        return lineage
    paths = dict.fromkeys(path.resolve() for path in (*preferred, *_list_recorded_paths(lineage, run_directory)))
    candidates = [replace(lineage, source=str(path)) for path in paths]
    existing = [candidate for candidate in candidates if Path(candidate.source, INDEX).is_file()]
    for candidate in existing:
        with suppress(UserError):  # another kind of pipeline may be there now
            if len(existing) == 1 or not candidate.list_changed_components():
                return candidate
    return next(iter(existing or candidates), lineage)


def _list_recorded_paths(lineage: Lineage, run_directory: Path) -> Iterator[Path]:
    recorded = standing.record(run_directory).get("origins", {}).get("init_from", {}).get("lineage")
    if recorded and not recorded["revision"]:
        yield resolve_recorded_path(run_directory, recorded["source"])
    with suppress(OSError):
        yield Path(_get_index_entry(lineage).read_text(encoding="utf-8"))


def resolve_recorded_path(run_directory: Path, path: str) -> Path:
    """The current location of a `path` that the run was given.

    If it no longer exists, and the run was moved together with it, this is the same path relative to the run.
    """
    record = standing.record(run_directory)
    working_directory = Path(record.get("cwd", ""))
    original = (working_directory / Path(path).expanduser()).resolve()
    if original.exists() or "out" not in record.get("settings", {}):
        return original
    original_run = (working_directory / Path(record["settings"]["out"]).expanduser()).resolve()
    if original.anchor != original_run.anchor:  # another drive
        return original
    moved = (run_directory.resolve() / original.relative_to(original_run, walk_up=True)).resolve()
    return moved if moved.exists() else original


def _get_index_entry(lineage: Lineage) -> Path:
    return cache_folder("pipelines") / digest(lineage.digest, sorted(lineage.component_digests.items()))
