"""Writes stores in another tool's format, into a folder that appears whole or not at all."""

import os
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tokenloom.errors import TokenloomError, TokenloomWarning, nearest, printable
from tokenloom.splits import train_first
from tokenloom.storage.disk import scratch, sync_file, sync_folder
from tokenloom.store.copy import folder_name
from tokenloom.store.document_index import DocumentIndex
from tokenloom.store.files import StoreFiles
from tokenloom.store.foreign import bare, llmc, megatron

_TYPES = {"megatron": megatron.WRITES, "llmc": llmc.WRITES, "bin": bare.WRITES}


@dataclass(frozen=True)
class ExportedSplit:
    """What was written for one split."""

    documents: int
    tokens: int
    files: list[Path]


@dataclass(frozen=True)
class Exported:
    """What was written for one source."""

    dtype: str
    lost: list[str]
    """What the store has and the files do not."""
    splits: dict[str, ExportedSplit]


@dataclass(frozen=True)
class Export:
    """One run of `tokenloom export`. Its settings are checked when it is made, so before any source is prepared."""

    format: str
    out: Path
    dtype: str | None = None
    file_tokens: int | None = None
    without_mask: bool = False

    def __post_init__(self) -> None:
        if self.format not in _TYPES:
            raise TokenloomError(f'--to: "{self.format}" is unknown. {nearest(self.format, _TYPES)}')
        if self.dtype not in (None, *_TYPES[self.format]):
            raise TokenloomError(f'--dtype: {self.format} has no "{self.dtype}". Choose from: {self._types}.')
        if self.file_tokens is not None and self.format != "llmc":
            raise TokenloomError(f"--file-tokens is for llmc: {self.format} has one file of ids a split. Leave it out.")
        if self.file_tokens is not None and not 0 < self.file_tokens <= llmc.MOST_TOKENS:
            raise TokenloomError(
                f"--file-tokens: llm.c counts tokens in an int32. Give 1 to {llmc.MOST_TOKENS:,} "
                f"(got {self.file_tokens:,})."
            )
        if os.path.lexists(self.out) and not (self.out.is_dir() and not any(self.out.iterdir())):
            raise TokenloomError(f"{self.out}: exists, and export replaces nothing. Choose a new or empty folder.")
        if self.out.resolve() == Path.cwd() or os.path.ismount(self.out.resolve()):
            raise TokenloomError(f"{self.out}: the folder is renamed into place, which fails here. Name a subfolder.")

    @property
    def _types(self) -> str:
        return ", ".join(_TYPES[self.format])

    def run(self, folders: dict[str, StoreFiles]) -> dict[str, Exported]:
        """One source's files go in the folder itself, and those of several each in a folder of its name."""
        for name, folder in folders.items():
            if _has_mask(folder) and not self.without_mask:
                raise TokenloomError(
                    f'Source "{name}" has a loss mask, which {self.format} cannot keep. Whatever read the files would '
                    "train on every token, prompts included. If that is meant, pass --without-mask."
                )
        dtype = self._dtype(folders)
        place = self.out.resolve()
        results = {}
        try:
            with scratch(place.parent, ".tokenloom") as draft:
                for name, folder in folders.items():
                    inner = Path(folder_name(name) if len(folders) > 1 else "")
                    (draft / inner).mkdir(exist_ok=not inner.name)
                    splits = {
                        split: self._write(DocumentIndex(folder, split), split, dtype, draft, inner)
                        for split in train_first(folder.manifest.splits)
                    }
                    results[name] = Exported(dtype, self._lost(name, folder), splits)
                    sync_folder(draft / inner)
                sync_folder(draft)
                if place.is_dir():
                    place.rmdir()  # fails if anything has appeared in it
                draft.rename(place)
                sync_folder(place.parent)
        except OSError as error:
            cause = error.strerror or error
            raise TokenloomError(f"{self.out}: cannot be written ({cause}). Check the space and the rights.") from None
        return results

    def _dtype(self, folders: dict[str, StoreFiles]) -> str:
        """The type of the ids: one for all sources, since the tools take one for a run."""
        largest = max(folder.manifest.tokenizer.vocab_size for folder in folders.values()) - 1
        fitting = [dtype for dtype in _TYPES[self.format] if np.iinfo(dtype).max >= largest]
        if self.dtype not in (None, *fitting):
            raise TokenloomError(f"--dtype: {self.dtype} cannot hold ids up to {largest:,}. Use {fitting[0]}.")
        return self.dtype or fitting[0]

    def _write(self, index: DocumentIndex, split: str, dtype: str, draft: Path, inner: Path) -> ExportedSplit:
        # nanoGPT and llm.c look for "val".
        name = "val" if split == "validation" else folder_name(split)
        with scratch(draft, ".split") as room:
            if self.format == "llmc":
                llmc.write(index, room / name, dtype, self.file_tokens or llmc.DEFAULT_TOKENS)
            else:
                (megatron.write if self.format == "megatron" else bare.write)(index, room / name, dtype)
            files = sorted(room.iterdir())
            for path in files:
                sync_file(path)
                if (draft / inner / path.name).exists():  # a file system that ignores case
                    raise TokenloomError(f"Two splits would both be written to {path.name}. Rename one.")
                path.rename(draft / inner / path.name)
        return ExportedSplit(index.count, index.tokens, [self.out / inner / path.name for path in files])

    def _lost(self, name: str, folder: StoreFiles) -> list[str]:
        """Warns of what the format cannot keep, and returns the names of those things."""
        lost = {}
        if _has_mask(folder):
            lost["loss mask"] = "Whatever reads these files trains on every token, prompts included."
        if self.format != "megatron" and any(split.documents > 1 for split in folder.manifest.splits.values()):
            lost["document boundaries"] = "Only BOS or EOS ids mark them. --to megatron keeps them."
        if folder.manifest.has_weights:
            lost["weights"] = "Whatever reads these files counts every token the same."
        if folder.manifest.kept:
            lost["columns"] = "`tokenloom prepare --out` keeps them."
        for what, effect in lost.items():
            message = f'Source "{name}": {self.format} cannot keep its {what}. {effect}'
            warnings.warn(printable(message), TokenloomWarning, stacklevel=3)
        return list(lost)


def _has_mask(folder: StoreFiles) -> bool:
    """Whether more than the first token of each document is without loss."""
    shards = folder.manifest.shards
    return folder.manifest.masked and any(shard.trained < shard.tokens - shard.documents for shard in shards)
