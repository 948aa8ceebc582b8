"""A source of other tools' token files: its inputs, and the key that they give its store."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from tokenloom.cache.cache import Cache
from tokenloom.cache.file_hashes import FileMemo
from tokenloom.errors import TokenloomError
from tokenloom.hashing import digest
from tokenloom.kinds.encoder import frame_token
from tokenloom.preparing.inputs import Input, Reader
from tokenloom.preparing.job import Job, check_splits
from tokenloom.read import InputFile
from tokenloom.recipe import Recipe
from tokenloom.recipe.source import Tokens
from tokenloom.select.stored import selection_settings
from tokenloom.store.checksummed_json import FORMAT
from tokenloom.store.external_tokens import ExternalFile, ExternalTokens
from tokenloom.store.foreign.file import TokenFile
from tokenloom.store.foreign.find import find_token_files
from tokenloom.store.foreign.formats import read_token_file
from tokenloom.store.foreign.scan import Separator
from tokenloom.store.manifest import Manifest
from tokenloom.store.vocabulary import NO_TOKENIZER
from tokenloom.tokenizer import Definition, load

# Raise it when the same files would give other shards.
_VERSION = 1


@dataclass(frozen=True, eq=False)
class Pinned:
    """A token file as it was when it was hashed."""

    tokens: TokenFile
    parts: list[tuple[InputFile, str]]
    """The file of ids and its index, if it has one, each with its hash."""

    def check_unchanged(self) -> None:
        for file, _ in self.parts:
            file.check_unchanged()


@dataclass(frozen=True, eq=False)
class TokenJob(Job):
    """Has no encoder. Its shards stay on this machine, as its files do."""

    pinned: list[Pinned]
    """One for each of `all_inputs`."""
    separator: Separator | None

    @classmethod
    def find(cls, name: str, recipe: Recipe, definition: Definition | None, cache: Cache) -> "TokenJob":
        source, cache, definition = recipe.sources[name], replace(cache, shared_dir=None), definition or NO_TOKENIZER
        keys = source.tokens
        assert keys is not None
        found, memo = find_token_files(keys.files, recipe.base), FileMemo(cache)
        files = [read_token_file(file, keys.format, keys.dtype) for files in found.values() for file in files]
        _require_alike(files)
        separator = _separator(name, keys, files, definition)
        selection = selection_settings(source, recipe) | {"tokenizer": definition.fingerprint}
        if source.bos is not None:
            selection["bos"] = _token(name, "bos", source.bos, definition)
        check_splits(name, source, {split: [Input(part[0].name)] for split, part in found.items()})

        with ThreadPoolExecutor(8) as pool:
            pinned = list(pool.map(lambda tokens: _pin(tokens, memo), files))
        memo.save()
        remaining = iter(pinned)
        inputs = {split: [_input(next(remaining)) for _ in part] for split, part in found.items()}
        encoding: dict[str, object] = {"tokens": _VERSION, "store": FORMAT, "shard_bytes": recipe.shard_bytes}
        if definition is not NO_TOKENIZER:  # it gives the bytes of each document's text
            encoding |= {"tokenizer": definition.fingerprint}
        if separator is not None:
            encoding |= {"separator": separator.id, "separator_starts": separator.starts}
        reader = Reader.of(source, recipe.shard_bytes)
        return cls(name, source, recipe, cache, definition, reader, inputs, encoding, selection, pinned, separator)

    def outside(self, manifest: Manifest) -> list[ExternalTokens]:
        """Where each shard's tokens are. A file's shards follow each other in it."""
        parts = (pinned.parts[0] for pinned in self.pinned)
        files = [ExternalFile(data.path, data.name, data.signature, content) for data, content in parts]
        places, done = [], [0] * len(self.pinned)
        for entry in manifest.shards:
            tokens = self.pinned[entry.file].tokens
            offset = tokens.offset + done[entry.file] * tokens.itemsize
            places.append(ExternalTokens(files[entry.file], offset))
            done[entry.file] += entry.tokens
        return places


def _pin(tokens: TokenFile, memo: FileMemo) -> Pinned:
    return Pinned(tokens, [(file, file.identify(memo)) for file in (tokens.data, tokens.index) if file is not None])


def _input(pinned: Pinned) -> Input:
    tokens, hashes = pinned.tokens, [content for _, content in pinned.parts]
    content = f"{tokens.format}:{digest(tokens.dtype, hashes)}"
    return Input(tokens.data.name, tokens.data, content=content)


def _require_alike(files: list[TokenFile]) -> None:
    def shown(file: TokenFile) -> str:
        return f"{file.format}, {file.dtype}" + ", no index" * (file.format == "datatrove" and file.index is None)

    for file in files:
        if shown(file) != shown(files[0]):
            raise TokenloomError(
                f"{file.data.name} ({shown(file)}) differs from {files[0].data.name} ({shown(files[0])}). "
                "If both are meant, give each kind a source of its own."
            )


def _separator(name: str, keys: Tokens, files: list[TokenFile], definition: Definition) -> Separator | None:
    if keys.separator is None:
        return None
    if (first := files[0]).index is not None:
        raise TokenloomError(f"{first.index.name}: gives the documents of {first.data.name} already. Remove separator.")
    found = _token(name, "separator", keys.separator, definition)
    assert found is not None
    if keys.separator_at is not None:
        return Separator(found, keys.separator_at == "start")
    return Separator(found, first.format == "llmc" or first.read(0, min(1, first.count)).tolist() == [found])


def _token(name: str, key: str, choice: bool | int | str, definition: Definition) -> int | None:
    try:
        if definition is not NO_TOKENIZER:
            return frame_token(key, choice, load(definition))
        if choice is False:
            return None
        if choice is True or isinstance(choice, str) or not 0 <= choice < 1 << 32:
            raise TokenloomError(f"{key}: without a tokenizer, give an id from 0 to 2^32 - 1 (got {choice}).")
        return choice
    except TokenloomError as error:
        raise TokenloomError(f'Source "{name}": {error}') from None
