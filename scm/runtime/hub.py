"""Downloads from the Hugging Face Hub."""

from contextlib import suppress
from pathlib import Path

from scm.errors import UserError


def download_files(repository: str, patterns: list[str], revision: str | None = None) -> Path:
    """Return the repository's snapshot directory, whose name is the revision, with the files that match `patterns`.

    Offline, the snapshot has only what is cached, which may be another selection of files, such as diffusers makes.
    """
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=patterns))
    except errors.LocalEntryNotFoundError:
        with suppress(errors.LocalEntryNotFoundError):
            return Path(snapshot_download(repository, revision=revision, allow_patterns=[], local_files_only=True))
        raise
    except errors.GatedRepoError as error:
        advice = f"accept its terms at https://huggingface.co/{repository}, then log in with `hf auth login`"
        raise UserError(f"{repository} is a gated repository: {advice}, or set HF_TOKEN to an access token") from error


def download_configs(repository: str, revision: str | None = None) -> Path:
    """Download the JSON files, the model card and the licence."""
    from huggingface_hub import utils

    with utils.disable_progress_bars():
        return download_files(repository, ["*.json", "README.md", "LICEN[CS]E*"], revision)
