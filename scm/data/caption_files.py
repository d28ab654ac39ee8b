"""Matching the sidecar files and metadata rows of a directory or an archive to its images."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from posixpath import basename, dirname, join, normpath, splitext

from scm.data import decoding, entries
from scm.data.captions import CaptionCollector, normalize_caption
from scm.data.metadata import MetadataRow, is_metadata_file, parse_metadata
from scm.data.repeats import get_directory_caption
from scm.data.text_files import decode_text
from scm.errors import UserError

SIDECAR_SUFFIXES = ".txt", ".caption"  # in order of precedence
CAPTION_SUFFIXES = (*SIDECAR_SUFFIXES, ".jsonl", ".csv")
UNSUPPORTED_SUFFIXES = ".json", ".tsv", ".xlsx", ".xls", ".ods", ".rtf", ".parquet", ".captions", ".tags"
DOCUMENT_PREFIXES = "readme", "license", "licence"
LocatedCaption = tuple[str, str]  # a location and a caption


class CaptionFiles:
    """The caption files among `names`, which lists all files of `source`. `image_names` are the training images."""

    def __init__(self, source: Path, names: list[str], image_names: list[str], skipped: Counter[str]) -> None:
        self.source = source
        self.names = names
        self.image_names = image_names
        self.skipped = skipped
        self.used_names: set[str] = set()
        self.unmatched_rows: list[MetadataRow] = []
        self._sidecar_names = [name for name in names if name.lower().endswith(SIDECAR_SUFFIXES)]
        self._stems = _get_sidecar_stems(image_names) if self._sidecar_names else {}
        self._name_set = set(names)
        self._differs_from_format_2 = False

    def collect_captions(self, collector: CaptionCollector, outer_names: Sequence[str] = ()) -> None:
        """Add each image's caption to `collector`. `outer_names` are the unread files beside an archive."""
        captions = self._read_primary_captions()
        captions |= self._read_secondary_captions([name for name in self.image_names if not captions.get(name)])
        cause = self._find_missing_caption_cause(outer_names) if len(captions) < len(self.image_names) else None
        suffix = f" in {self.source}"
        for name in self.image_names:
            caption = captions.get(name)
            collector.add_caption(caption, name + suffix, cause, None if caption else get_directory_caption(name))
        collector.differs_from_format_2 |= self._differs_from_format_2

    def describe_unmatched_rows(self) -> str | None:
        if not self.unmatched_rows:
            return None
        row, *others = self.unmatched_rows
        other_count = f" (nor do {len(others):,} more rows)" if others else ""
        advice = "give the path relative to the metadata file, or delete the row"
        return f"the file_name '{row.file_name[:200]}' in {row.location} matches no image{other_count}: {advice}"

    def _read_primary_captions(self) -> dict[str, str]:
        """Read the metadata files and each image's `.txt`. Their non-empty captions of one image must be equal."""
        sidecars = {name[:-4]: name for name in self._sidecar_names if name.lower().endswith(".txt")}
        images_by_sidecar = defaultdict(list)
        for image_name, stems in self._stems.items():
            if sidecar := next(filter(None, map(sidecars.get, stems)), None):
                images_by_sidecar[sidecar].append(image_name)
        found: dict[str, LocatedCaption] = {}
        suffix = f" in {self.source}"
        for name, content in entries.read(self.source, {*images_by_sidecar, *self._find_metadata_files()}):
            location = name + suffix
            if name in images_by_sidecar:
                self.used_names.add(name)
                caption = _parse_sidecar(content, location)
                for image_name in images_by_sidecar[name]:
                    self._merge_caption(found, image_name, location, caption)
            else:
                self._read_metadata(found, name, content, location)
        return {name: found[name][1] for name in self.image_names if name in found}

    def _read_metadata(self, found: dict[str, LocatedCaption], name: str, content: bytes, location: str) -> None:
        directory = dirname(name)
        matched_names = set()
        for row in parse_metadata(name, content, location, self._is_image_name, self.skipped):
            self.used_names.add(name)
            image_name = self._resolve_file_name(directory, row.file_name)
            if image_name is None:
                self.unmatched_rows.append(row)
                self.skipped["metadata rows that match no image"] += 1
                continue
            if image_name in matched_names:
                self.skipped["duplicate metadata rows"] += 1
            matched_names.add(image_name)
            if row.caption is not None:
                self._merge_caption(found, image_name, row.location, row.caption)
        self._differs_from_format_2 |= bool(matched_names) and name.lower().endswith(".parquet")

    def _merge_caption(self, found: dict[str, LocatedCaption], image_name: str, location: str, caption: str) -> None:
        previous_location, previous = found.get(image_name, ("", ""))
        if not previous:
            found[image_name] = location, caption
        elif caption and caption != previous:
            both = f"'{previous[:80]}' ({previous_location}) and '{caption[:80]}' ({location})"
            raise UserError(f"{image_name} in {self.source} has the captions {both}: keep one of them")

    def _read_secondary_captions(self, image_names: list[str]) -> dict[str, str]:
        """Read the first non-empty sidecar of each image among those not yet used, ignoring the case of its name."""
        unused = {name.casefold(): name for name in self._sidecar_names if name not in self.used_names}
        if not (unused and image_names):
            return {}
        owner_stems = {stem for stems in self._stems.values() for stem in stems}
        candidates = {}
        for image_name in image_names:
            stems = self._stems[image_name]
            keys = [stem.casefold() + suffix for suffix in SIDECAR_SUFFIXES for stem in stems]
            candidates[image_name] = [
                name
                for name in map(unused.get, keys)
                if name and (splitext(name)[0] in stems or splitext(name)[0] not in owner_stems)
            ]
        contents = entries.read(self.source, {name for names in candidates.values() for name in names})
        texts = {name: _parse_sidecar(content, f"{name} in {self.source}") for name, content in contents}
        captions = {}
        for image_name, names in candidates.items():
            if names:
                name = next(filter(texts.get, names), names[0])
                self.used_names.add(name)
                captions[image_name] = texts[name]
        self._differs_from_format_2 |= any(captions.values())
        return captions

    def _find_metadata_files(self) -> list[str]:
        """Exclude those whose directory contains only skipped images, as that of a test split does."""

        def is_excluded(name: str) -> bool:
            prefix = name.removesuffix(basename(name))
            if any(image_name.startswith(prefix) for image_name in self.image_names):
                return False
            return any(other.startswith(prefix) and decoding.is_image(other) for other in self.names)

        return [name for name in self.names if is_metadata_file(name) and not is_excluded(name)]

    def _resolve_file_name(self, directory: str, file_name: str) -> str | None:
        """Return the file that a metadata row in `directory` names. The row may repeat the end of `directory`."""
        exact_name = entries.clean(join(directory, file_name))
        if exact_name in self._name_set:
            return exact_name
        relative_name = entries.clean(file_name).casefold()
        parts = directory.casefold().split("/")
        prefixes = ["", *("/".join(parts[index:]) + "/" for index in range(len(parts)))]
        for prefix in filter(relative_name.startswith, prefixes):
            key = normpath(join(*parts, relative_name.removeprefix(prefix)))
            if len(matches := self._names_by_casefold.get(key, [])) == 1:
                self._differs_from_format_2 = True
                return matches[0]
        return None

    @cached_property
    def _names_by_casefold(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for name in self.names:
            index[name.casefold()].append(name)
        return index

    @cached_property
    def _image_basenames(self) -> set[str]:
        return {basename(name).casefold() for name in self.names if decoding.is_image(name)}

    def _is_image_name(self, cell: str) -> bool:
        return basename(entries.clean(cell.strip(' "'))).casefold() in self._image_basenames

    def _find_missing_caption_cause(self, outer_names: Sequence[str]) -> str | None:
        """Name a metadata row or an unread file that may hold the missing captions."""
        if description := self.describe_unmatched_rows():
            return f"Also, {description}"
        image_stems = {splitext(name)[0] for name in self.names if decoding.is_image(name)}
        owned_sidecars = {name for name in self._sidecar_names if splitext(name)[0] in image_stems}
        excluded_metadata = set(filter(is_metadata_file, self.names)).difference(self._find_metadata_files())
        unread_names = self._name_set - self.used_names - owned_sidecars - excluded_metadata
        if name := min(_filter_caption_like([*unread_names, *outer_names]), default=None):
            formats = "NAME.txt or NAME.caption beside each image, or a metadata.csv or metadata.jsonl"
            return f"{name} is not read as the caption of any image. Captions must be in {formats}"
        return None


def has_sidecars(names: list[str], image_names: list[str]) -> bool:
    stems = {splitext(name)[0] for name in names if name.lower().endswith(SIDECAR_SUFFIXES)}
    return any(splitext(name)[0] in stems for name in image_names)


def _filter_caption_like(names: Iterable[str]) -> list[str]:
    suffixes = CAPTION_SUFFIXES + UNSUPPORTED_SUFFIXES
    candidates = (name for name in names if name.lower().endswith(suffixes))
    return [name for name in candidates if not basename(name).lower().startswith(DOCUMENT_PREFIXES)]


def _parse_sidecar(content: bytes, location: str) -> str:
    return normalize_caption(decode_text(content, location), location) or ""


def _get_sidecar_stems(image_names: list[str]) -> dict[str, list[str]]:
    """Return the possible stems of each image's sidecar. WebDataset's ends at the first dot, and must be unique."""
    keys = {name: join(dirname(name), basename(name).partition(".")[0]) for name in image_names}
    key_counts = Counter(keys.values())
    return {name: [name, splitext(name)[0], *[key] * (key_counts[key] == 1)] for name, key in keys.items()}
