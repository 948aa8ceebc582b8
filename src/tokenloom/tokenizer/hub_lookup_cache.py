"""Caches where a complete copy of a model's tokenizer lies in the Hugging Face cache.

Importing the part of huggingface_hub that looks into its cache would nearly double a warm start. An entry here repeats
its last answer, while the revision and the folder's files are unchanged. Losing an entry only costs that import.
"""

import contextlib
from pathlib import Path

import msgspec

from tokenloom.hashing import digest


def recall(name: str) -> Path | None:
    """The folder that was recorded for the model, unless the cache has changed since."""
    with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
        revision, folder, files = msgspec.json.decode(_path(name).read_bytes(), type=tuple[str, str, list[str]])
        if _files(revision, Path(folder)) == files:
            return Path(folder)
    return None


def remember(name: str, revision: str, folder: Path) -> None:
    """Records a complete folder, unless the cache is read-only. A half-written entry reads as missing."""
    with contextlib.suppress(OSError, ValueError):
        _path(name).parent.mkdir(parents=True, exist_ok=True)
        _path(name).write_bytes(msgspec.json.encode((revision, str(folder), _files(revision, folder))))


def _path(name: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_ASSETS_CACHE, "tokenloom", "models", "complete", digest(str(constants.HF_HUB_CACHE), name))


def _files(revision: str, folder: Path) -> list[str]:
    """The settings and templates in the folder. Raises if the revision now stands for another commit."""
    commit = revision if revision == folder.name else (folder.parents[1] / "refs" / revision).read_text()
    if commit != folder.name:
        raise FileNotFoundError(revision)
    files = [*folder.glob("*.json"), *folder.glob("*.jinja"), *folder.glob("*/*.jinja")]
    return sorted(str(file) for file in files if file.exists())
