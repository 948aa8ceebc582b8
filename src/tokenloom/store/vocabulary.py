"""Checks that the sources of a recipe agree on what each id means."""

from dataclasses import dataclass, replace

import xxhash

from tokenloom.arrays import Array
from tokenloom.errors import TokenloomError
from tokenloom.store.files import StoreFiles
from tokenloom.store.npy import Damaged
from tokenloom.tokenizer import Definition, Tokenizer, load
from tokenloom.tokenizer.user.definition import UserDefinition

# Stands in where a store was made of token files by a recipe that names no tokenizer. It cannot be loaded.
NO_TOKENIZER = Definition.of("none", "none", {})


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer that is loaded only if it is asked for. It comes from a store, or else from the recipe."""

    owner: str
    origin: StoreFiles | Definition
    name: str
    fingerprint: str
    size: int
    bos_id: int | None
    eos_id: int | None

    @classmethod
    def of_store(cls, owner: str, files: StoreFiles) -> "Vocabulary":
        info = files.manifest.tokenizer
        facts = info.name, info.fingerprint, info.vocab_size, info.bos_id, info.eos_id
        return cls(owner, files, *facts)

    @classmethod
    def of_recipe(cls, definition: Definition) -> "Vocabulary":
        tokenizer = load(definition)
        facts = definition.name, definition.fingerprint, tokenizer.vocab_size, tokenizer.bos_id, tokenizer.eos_id
        return cls("the recipe", definition, *facts)

    @property
    def has_tokenizer(self) -> bool:
        return self.fingerprint != NO_TOKENIZER.fingerprint

    def load(self) -> Tokenizer:
        return load(self.origin) if isinstance(self.origin, Definition) else stored_tokenizer(self.origin)

    def token_bytes(self) -> Array:
        return self.load().token_weights() if isinstance(self.origin, Definition) else self.origin.token_bytes()


def stored_tokenizer(files: StoreFiles) -> Tokenizer:
    """Loads the tokenizer saved in a store, after verifying its files' checksums."""
    if files.definition is not None:
        return load(files.definition)
    info = files.manifest.tokenizer
    contents = {}
    for name, checksum in info.files.items():
        path = files.tokenizer_path / "files" / name
        try:
            contents[name] = path.read_bytes()
        except OSError as error:
            raise Damaged(path, f"it cannot be read ({error.strerror})") from None
        if xxhash.xxh3_128_hexdigest(contents[name]) != checksum:
            raise Damaged(path, "its content does not match its checksum")
    return load(Definition(info.family, info.name, contents, info.fingerprint))


def with_own_tokenizer(files: StoreFiles, definition: Definition | None) -> StoreFiles:
    """Lends a user's tokenizer object to a store that it made, which has only a description of it."""
    info = files.manifest.tokenizer
    if not isinstance(definition, UserDefinition) or info.family != definition.family:
        return files
    if info.fingerprint != definition.fingerprint and stored_tokenizer(files).lineage() != load(definition).lineage():
        return files
    return replace(files, definition=definition)


def shared_vocabulary(
    definition: Definition | None, stores: dict[str, StoreFiles], owner: str = 'source "{}"'
) -> Vocabulary | None:
    """The vocabulary of a run: the largest among the recipe's and the stores', the recipe's in a tie.

    Raises unless every other one is a subset of it. `owner` is the form in which messages name a store.
    """
    own = definition and definition.fingerprint
    ordered = sorted(stores.items(), key=lambda item: item[1].manifest.tokenizer.fingerprint != own)
    found = [Vocabulary.of_store(owner.format(name), files) for name, files in ordered]
    if definition and not (ordered and ordered[0][1].manifest.tokenizer.fingerprint == own):
        found.insert(0, Vocabulary.of_recipe(definition))
    without_tokenizer = sorted(
        (vocabulary for vocabulary in found if not vocabulary.has_tokenizer), key=lambda vocabulary: -vocabulary.size
    )
    found = [vocabulary for vocabulary in found if vocabulary.has_tokenizer]
    widest = _widest(found) if found else None
    if without_tokenizer and widest is None:
        bos = {vocabulary.bos_id for vocabulary in without_tokenizer} - {None}
        eos = {vocabulary.eos_id for vocabulary in without_tokenizer} - {None}
        return replace(
            without_tokenizer[0],
            bos_id=bos.pop() if len(bos) == 1 else None,
            eos_id=eos.pop() if len(eos) == 1 else None,
        )
    if without_tokenizer and widest and without_tokenizer[0].size > widest.size:
        largest = without_tokenizer[0]
        raise TokenloomError(
            f"The tokens of {largest.owner} have ids up to {largest.size - 1:,}, and those of the tokenizer of "
            f"{widest.owner} ({widest.name}) end at {widest.size - 1:,}. Use the tokenizer that wrote them."
        )
    return widest


def _widest(found: list[Vocabulary]) -> Vocabulary:
    """The vocabulary with the most added tokens, which must extend all others. Loads tokenizers only if they differ."""
    distinct = {vocabulary.fingerprint: vocabulary for vocabulary in reversed(found)}
    if len(distinct) == 1:
        return found[0]
    lineages = {fingerprint: vocabulary.load().lineage() for fingerprint, vocabulary in distinct.items()}
    widest = max(found, key=lambda vocabulary: len(lineages[vocabulary.fingerprint][1]))
    ancestry, added = lineages[widest.fingerprint]
    for other in found:
        other_ancestry, other_added = lineages[other.fingerprint]
        if other_ancestry != ancestry or not other_added.items() <= added.items():
            raise TokenloomError(
                f"The tokenizer of {other.owner} ({other.name}) differs from that of {widest.owner} ({widest.name}), "
                "so the same id would mean two things. Prepare all sources with one tokenizer."
            )
    return widest
