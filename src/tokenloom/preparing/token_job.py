"""A source of other tools' token files, which are indexed and then read in place."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tokenloom.cache.cache import Cache
from tokenloom.cache.file_hashes import FileMemo
from tokenloom.errors import TokenloomError
from tokenloom.hashing import digest
from tokenloom.kinds.encoder import frame_id
from tokenloom.kinds.kind import Kind
from tokenloom.kinds.table import PLAIN
from tokenloom.preparing.inputs import Input, Reader
from tokenloom.preparing.job import Job, TokenFacts, check_splits
from tokenloom.preparing.keep_tokenizer import keep_no_tokenizer, keep_tokenizer
from tokenloom.preparing.pipeline import BuildContext, Pipeline
from tokenloom.preparing.tasks import Task
from tokenloom.preparing.token_pipeline import IDS, TokenPipeline
from tokenloom.recipe import Recipe
from tokenloom.recipe.input_keys import Tokens
from tokenloom.select.stored import selection_settings
from tokenloom.storage.input_file import InputFile
from tokenloom.storage.local import LocalPath
from tokenloom.store.checksummed_json import FORMAT
from tokenloom.store.external_tokens import ExternalFile, ExternalTokens
from tokenloom.store.foreign.file import TokenFile
from tokenloom.store.foreign.find import find_token_files
from tokenloom.store.foreign.formats import read_token_file
from tokenloom.store.foreign.scan import Separator
from tokenloom.store.manifest import Manifest, TokenizerInfo
from tokenloom.store.shard import Shard
from tokenloom.store.verify import Fault, Verifier
from tokenloom.store.vocabulary import NO_TOKENIZER
from tokenloom.tokenizer import Definition, load

# Raise it when the same files would give other shards.
_VERSION = 1


@dataclass(frozen=True, eq=False)
class HashedFile:
    """A token file, with the checksums that its parts had when they were listed."""

    tokens: TokenFile
    checksums: dict[InputFile, str]
    """Of the file of ids, and then of its index if it has one."""

    @classmethod
    def of(cls, tokens: TokenFile, memo: FileMemo) -> "HashedFile":
        return cls(tokens, {file: file.identify(memo) for file in (tokens.data, tokens.index) if file is not None})

    def as_input(self) -> Input:
        content = f"{self.tokens.format}:{digest(self.tokens.dtype, list(self.checksums.values()))}"
        return Input(self.tokens.data.name, self.tokens.data, content=content)

    def as_external_file(self) -> ExternalFile:
        data = self.tokens.data
        return ExternalFile(data.path, data.name, data.signature, self.checksums[data])


@dataclass(frozen=True, eq=False, kw_only=True)
class TokenJob(Job):
    """A job that tokenizes nothing. Its shards stay on this machine, as its files do."""

    files: list[HashedFile]
    """One for each of `all_inputs`."""
    separator: Separator | None

    @classmethod
    def of(cls, name: str, recipe: Recipe, definition: Definition | None, cache: Cache) -> "TokenJob":
        """Finds, checks and hashes the source's token files."""
        source = recipe.sources[name]
        keys = source.tokens
        assert keys is not None
        cache = replace(cache, shared_dir=None)
        definition = definition or NO_TOKENIZER
        found = find_token_files(keys.files, recipe.folder_of("tokens", name))
        opened = [read_token_file(file, keys.format, keys.dtype) for files in found.values() for file in files]
        _require_alike(opened)
        separator = _separator(name, keys, opened[0], definition)
        selection = selection_settings(source, recipe) | {"tokenizer": definition.fingerprint}
        if source.bos is not None:
            selection["bos"] = _token_id(name, "bos", source.bos, definition)
        check_splits(name, source, {split: files[0].name for split, files in found.items()})

        memo = FileMemo(cache)
        with ThreadPoolExecutor(8) as pool:
            hashed = list(pool.map(lambda tokens: HashedFile.of(tokens, memo), opened))
        memo.save()
        remaining = iter(hashed)
        encoding: dict[str, object] = {"tokens": _VERSION, "store": FORMAT, "shard_bytes": recipe.shard_bytes}
        if definition is not NO_TOKENIZER:  # it gives the bytes of each document's text
            encoding |= {"tokenizer": definition.fingerprint}
        if separator is not None:
            encoding |= {"separator": separator.id, "separator_starts": separator.starts}
        return cls(
            name=name,
            recipe=recipe,
            cache=cache,
            definition=definition,
            reader=Reader.of(source, recipe.shard_bytes),
            inputs={split: [next(remaining).as_input() for _ in files] for split, files in found.items()},
            encoding=encoding,
            selection=selection,
            files=hashed,
            separator=separator,
        )

    @property
    def kind(self) -> Kind:
        return PLAIN

    def plan_tasks(self) -> list[Task]:
        """One for each file."""
        inputs = [(split, item) for split, items in self.inputs.items() for item in items]
        return [
            Task(digest(self.encoding, item.content), split, [item], number, size=self.files[number].tokens.data.size)
            for number, (split, item) in enumerate(inputs)
        ]

    def pipeline(self, tasks: list[Task], context: BuildContext) -> Pipeline[Any]:
        token_bytes = None if self.definition is NO_TOKENIZER else load(self.definition).token_bytes()
        files = [file.tokens for file in self.files]
        return TokenPipeline(files, self.separator, token_bytes, self.recipe.shard_bytes, context)

    def for_cluster(self) -> None:
        return None

    def check_unchanged(self, task: Task) -> None:
        for file in self.files[task.first_input].checksums:
            file.check_unchanged()

    def token_facts(self, shards: list[tuple[Task, Shard]], engines: set[str]) -> TokenFacts:
        largest_ids, least_firsts, greatest_firsts = np.array([shard.array(IDS).tolist() for _, shard in shards]).T
        largest = int(largest_ids.max())
        first_id = int(least_firsts.min()) if least_firsts.min() == greatest_firsts.max() else None
        documents = sum(shard.rows("hashes") for _, shard in shards)
        if self.definition is NO_TOKENIZER:
            tokenizer = keep_no_tokenizer(self.cache)
            bos_id = self._bos_id(tokenizer, first_id, documents)
            eos_id = self.separator.id if self.separator and not self.separator.starts else None
            size = max(largest, bos_id or 0, eos_id or 0) + 1
            tokenizer = msgspec.structs.replace(tokenizer, vocab_size=size, bos_id=bos_id, eos_id=eos_id)
        else:
            tokenizer = keep_tokenizer(self.definition, self.cache)
            bos_id = self._bos_id(tokenizer, first_id, documents)
            if largest >= tokenizer.vocab_size:
                task, _ = shards[largest_ids.argmax()]
                raise TokenloomError(
                    f"{task.inputs[0].name}: has the id {largest:,}, and those of the tokenizer "
                    f"{self.definition.name} end at {tokenizer.vocab_size - 1:,}. Name the tokenizer that wrote it, "
                    "and check dtype."
                )
        file = self.files[0].tokens
        return TokenFacts(
            dtype=f"uint{8 * file.itemsize}",
            masked=False,
            bos_id=bos_id,
            tokenizer=tokenizer,
            engine="none",
            notes=[f"{file.format} files of {file.dtype} ids up to {largest:,}", self._how_documents_end()],
        )

    def _bos_id(self, tokenizer: TokenizerInfo, first_id: int | None, documents: int) -> int | None:
        """The id to treat as BOS. `first_id` is the one that starts every document, if one does."""
        if "bos" in self.selection:
            return self.selection["bos"]
        if self.separator is not None and self.separator.starts:
            return self.separator.id
        if self.definition is NO_TOKENIZER:
            return first_id if documents > len(self.files) else None
        return first_id if first_id in (tokenizer.bos_id, tokenizer.eos_id) else None

    def _how_documents_end(self) -> str:
        if self.files[0].tokens.index is not None:
            return "documents from the index"
        if self.separator is not None:
            return f"a document {'starts' if self.separator.starts else 'ends'} at each id {self.separator.id}"
        return "each file is one document, since there is no separator"

    def external_tokens(self, manifest: Manifest) -> list[ExternalTokens]:
        """A file's shards follow each other in it."""
        files = [file.as_external_file() for file in self.files]
        offsets = [file.tokens.offset for file in self.files]
        places = []
        for entry in manifest.shards:
            places.append(ExternalTokens(files[entry.file], offsets[entry.file]))
            offsets[entry.file] += entry.tokens * self.files[entry.file].tokens.itemsize
        return places

    def verify_external_tokens(self, verifier: Verifier) -> None:
        """Hashes each file again, without the memo. An edit makes a miss, so only silent damage shows here."""
        for hashed in self.files:
            for file, checksum in hashed.checksums.items():
                if file.checksum() != checksum:
                    path = Path(file.path)
                    problem = "its content has changed, although its size and times have not"
                    verifier.faults.append(Fault("tokens", LocalPath(path.parent), path.name, problem))
                verifier.count(file.size)


def _require_alike(files: list[TokenFile]) -> None:
    def shown(file: TokenFile) -> str:
        lacks_index = file.format == "datatrove" and file.index is None
        return f"{file.format}, {file.dtype}, no index" if lacks_index else f"{file.format}, {file.dtype}"

    for file in files:
        if shown(file) != shown(files[0]):
            raise TokenloomError(
                f"{file.data.name} ({shown(file)}) differs from {files[0].data.name} ({shown(files[0])}). "
                "If both are meant, give each kind a source of its own."
            )


def _separator(name: str, keys: Tokens, first: TokenFile, definition: Definition) -> Separator | None:
    """Unless the recipe says which, it starts documents in llm.c's files and in those that open with it."""
    if keys.separator is None:
        return None
    if first.index is not None:
        raise TokenloomError(f"{first.index.name}: gives the documents of {first.data.name} already. Remove separator.")
    found = _token_id(name, "separator", keys.separator, definition)
    assert found is not None
    if keys.separator_at is not None:
        return Separator(found, keys.separator_at == "start")
    return Separator(found, first.format == "llmc" or first.read(0, min(1, first.count)).tolist() == [found])


def _token_id(name: str, key: str, choice: bool | int | str, definition: Definition) -> int | None:
    """The id that the value of a recipe's key stands for."""
    try:
        return frame_id(key, choice, definition)
    except TokenloomError as error:
        raise TokenloomError(f'Source "{name}": {error}') from None
