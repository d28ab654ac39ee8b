"""A run's folder: who may write to it, what it was started with, and its logs."""

import json
import os
import shlex
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from scm.config import recipes
from scm.config.schema import Config, defaults, facts, flatten, is_free
from scm.errors import UserError, explained, require
from scm.models import standing
from scm.models.base_location import resolve_recorded_path
from scm.models.snapshots import Snapshots
from scm.runtime.files import write_text
from scm.runtime.notation import to_yaml
from scm.runtime.settings import plain, share_of
from scm.training import checkpoints

FOLDERS = "model", "best", "tuned", "samples", "trackers", "snapshots", "checkpoints"
RESULTS = "metrics.jsonl", "scores.jsonl", "curves.html", *FOLDERS


def _is_comparable(key: str, old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Not if it belongs to another network or objective than the stored run had."""
    name = f"{key.partition('.')[0]}.name"
    return old.get(name) == new.get(name)


class RunFolder:
    def __init__(self, out: str | Path) -> None:
        self.path = Path(out).expanduser()
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self.best = self.path / "best"
        self.snapshots = Snapshots(self.path)
        self.settings_file = self.path / "config.yaml"
        self.record_file = self.path / "run.json"

    def is_run(self) -> bool:
        return self.settings_file.is_file() and self.record_file.is_file()

    def settings(self) -> dict[str, Any]:
        return recipes.keys_in(self.settings_file)

    def record(self) -> dict[str, Any]:
        with explained(f"cannot read the run in {self.path}"):
            record = json.loads(self.record_file.read_text(encoding="utf-8"))
        ours = isinstance(record, dict) and "horizon" in record
        require(ours, f"{self.path} is not empty, and is no run: choose another out=")
        return record

    def stored(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The settings and the record of the run that is here, if one has saved anything."""
        with explained(f"this system cannot spell the folder {self.path}: use a UTF-8 locale"):
            os.fsencode(self.path)
        require(not self.path.is_file(), f"out={self.path} is a file")
        record = self.record() if self.record_file.exists() else {}
        if not self.is_run():
            found = [path for path in self.path.glob("[!.]*") if path != self.record_file]
            require(not found, f"{self.path} is not empty, and is no run: choose another out=")
            return {}, {}
        # A kill can leave a model before the first checkpoint. Any other model without one has lost its own.
        saved = checkpoints.newest_first(self.checkpoints) or (self.model.exists() and record.get("saved") != 0)
        return (self.settings(), record) if saved else ({}, {})

    def is_finished(self, steps: int) -> bool:
        """Also once its checkpoints have been cleared."""
        if newest := checkpoints.newest_first(self.checkpoints):
            return checkpoints.step_of(newest[0]) == steps and self.model.exists()
        if not (self.is_run() and self.model.exists()):
            return False
        if (saved := self.record().get("saved")) is not None:
            return saved == steps
        return self.settings()["steps"] == steps and (self.model / "README.md").exists()  # which the last step writes

    def is_same_path(self, recorded: str, given: str) -> bool:
        """Whether `given` is the path that the run has `recorded`, also after both have moved together."""
        return recorded == given or resolve_recorded_path(self.path, recorded) == Path(given).expanduser().resolve()

    def changes(self, config: Config, new: dict[str, Any], idle: Collection[str] = ()) -> list[str]:
        """How a run of `config`, whose record is `new`, differs from the one here."""
        record = self.record()
        values = flatten(plain(config))
        shares = {key: share for key, share in new["relative"].items() if isinstance(share, float)}
        values |= {key: share_of(share, record["horizon"]) for key, share in shares.items()}

        def same(key: str, before: Any, now: Any) -> bool:
            if before == now or is_free(key) or key in idle:
                return True
            if not (facts(key).path and before and now):
                return False
            is_model = key in ("init_from", "teacher") and key in record["digests"] and not recipes.is_recipe(now)
            return self.is_same_path(before, now) or (is_model and record["digests"][key] == new["digests"][key])

        found: dict[str, str] = {}
        for old in filter(None, [self.settings(), record.get("settings")]):  # the two differ if config.yaml was edited
            # A key that came with a later release had its default.
            old = {key: value for key, value in defaults(config).items() if _is_comparable(key, old, values)} | old
            for key in old.keys() | {key for key in values if key.startswith(("pretrain.", "time."))}:
                if not same(key, old.get(key), values.get(key)):
                    found[key] = f"{key}: {old.get(key)} -> {values.get(key)}"
        watched = {name: digest for name, digest in new["digests"].items() if name != "init_from"}
        narrowed = Path(record["data"]) in Path(new["data"]).parents  # as to one of the splits that it had merged
        if (new["revised"] or narrowed) and "revised" not in record:  # format 1 read other values from the same files
            del watched["data"]
        if new["differs_from_format_2"] and "differs_from_format_2" not in record:  # masks, captions or repeats
            watched.pop("data", None)
        changed = [name for name, digest in watched.items() if record["digests"].get(name, digest) != digest]
        return [found[key] for key in sorted(found)] + [f"the content of the {name}" for name in changed]

    def check_same(self, config: Config, new: dict[str, Any], idle: Collection[str], top: Path | None = None) -> None:
        """`top` is the run for which this one is a first stage."""
        stored, _ = self.stored()
        changes = self.changes(config, new, idle) if stored else []
        advice = f"`scm train {shlex.quote(str(top or self.path))}` resumes it with its own"
        if any(change.startswith("the content") for change in changes):
            advice = "restore them to resume it"
        problem = f"{self.path} holds a run with other settings ({'; '.join(changes)})"
        require(not changes, f"{problem}: {advice}; or choose another out=")

    def write(self, config: Config, record: dict[str, Any]) -> None:
        settings = plain(config)
        write_text(self.record_file, json.dumps(record | {"settings": flatten(settings)}, indent=2) + "\n")
        write_text(self.settings_file, to_yaml(settings))

    def has_results(self) -> bool:
        return self.model.exists() or self.best.exists() or bool(self.lines("metrics") or self.lines("scores"))

    def set_aside(self) -> Path:
        """Move what another run left here out of the way, whole."""
        place = next(path for number in count(1) if not (path := self.path / "earlier" / str(number)).exists())
        place.mkdir(parents=True)
        for path in self.settings_file, self.record_file:
            shutil.copy(path, place)
        for name in (*RESULTS, *(path.name for path in self.path.glob("tuned-*"))):
            if (self.path / name).exists():
                (self.path / name).rename(place / name)
        return place

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system releases the lock when a process dies, so a crash leaves none behind."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise UserError(f"another process is training in {self.path}") from None
        with held:
            for folder in (
                self.path,
                self.checkpoints,
                self.model,
                self.best,
                self.path / "samples",
                self.snapshots.folder,
            ):
                for leftover in [
                    *folder.glob(".partial-*"),
                    *(folder.glob(".tmp??????") if folder != self.path else []),
                ]:
                    if leftover.is_dir():
                        shutil.rmtree(leftover)
                    else:
                        leftover.unlink()
            yield

    def lines(self, name: str) -> list[dict[str, Any]]:
        return standing.log(self.path, name)

    def append(self, name: str, line: dict[str, Any]) -> None:
        with (self.path / f"{name}.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")

    def rewind(self, step: int) -> None:
        """Forget what was logged after the checkpoint of `step`, since it will be done again."""
        self.snapshots.rewind(step)
        for name in ("metrics", "scores"):
            kept = [line for line in self.lines(name) if step and line["step"] <= step]
            write_text(self.path / f"{name}.jsonl", "".join(json.dumps(line) + "\n" for line in kept))

    def sync(self) -> None:
        for path in self.path.glob("*.jsonl"):
            with path.open("a") as file:
                os.fsync(file.fileno())
