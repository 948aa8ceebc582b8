"""The manifest: what a store holds. It names things only by patterns that cannot lead out of the store."""

from typing import Annotated, Literal

import msgspec

from tokenloom.storage.location import Location
from tokenloom.store.checksummed_json import FORMAT, WITH_WEIGHTS, unseal
from tokenloom.store.kept_values import KeptType
from tokenloom.store.npy import ArrayInfo, Damaged
from tokenloom.store.serving import Serving

Size = Annotated[int, msgspec.Meta(ge=0, lt=1 << 60)]
Digest = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{16,64}\Z")]
ShardName = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{32}-[0-9]{1,9}\Z")]
FileName = Annotated[str, msgspec.Meta(pattern=r"^\w[\w.+-]{0,200}\Z")]

BY_FIELD = "held_out_by_their_split_field"
"""Counts the documents of training files whose records name another split."""

# The columns of a table of extents. An extent is a run of consecutive documents in one shard. The first three count
# what comes before it in the split, so a last row holds the totals; the others say where it starts in its shard.
DOCUMENTS, TOKENS, TRAINED, SHARD, FIRST_DOCUMENT, FIRST_TOKEN, FIRST_TRAINED = range(7)


class TokenizerInfo(msgspec.Struct, frozen=True):
    """What a loader needs of the tokenizer without loading it."""

    name: str
    family: str
    fingerprint: Digest
    files: dict[FileName, str]
    token_bytes: ArrayInfo
    vocab_size: Size
    bos_id: Size | None
    eos_id: Size | None


class ShardEntry(msgspec.Struct, frozen=True, omit_defaults=True):
    """A shard as the manifest lists it. `trained` counts the tokens with loss, and `runs` the rows of its mask."""

    name: ShardName
    checksum: Digest
    documents: Size
    tokens: Size
    trained: Size
    runs: Size
    file: Size
    """Add this to a file number in the shard to get its place in the manifest's files."""
    line: Size
    """Add this to a line number in the shard."""
    weights: Size = 0
    """Its runs of tokens whose weight is not 1."""


class SplitInfo(msgspec.Struct, frozen=True, omit_defaults=True):
    """Which documents a split takes from the shards, and their totals."""

    shards: tuple[Size, Size]
    """The range of the manifest's shards that it draws on."""
    extents: ArrayInfo | None
    """Where it takes only some of their documents, the table that says which."""
    documents: Size
    tokens: Size
    bytes: Size
    fingerprint: Digest
    clear_of: tuple[Digest, ...] = ()
    """The fingerprints of held-out splits of which it is known to hold no copy."""


class Manifest(msgspec.Struct, frozen=True, omit_defaults=True):
    """The content of manifest.json: one source's shards, splits and tokenizer."""

    source: str
    kind: str
    dtype: Literal["uint8", "uint16", "uint32", "uint64"]
    masked: bool
    bos_id: Size | None
    """The token that starts every text, if there is one. The held-out end of one text has none."""
    tokenizer: TokenizerInfo
    engine: str
    notes: list[str]
    """What was detected or assumed."""
    files: list[str]
    shards: list[ShardEntry]
    splits: dict[str, SplitInfo]
    counts: dict[str, int]
    kept: dict[str, KeptType] = {}
    """The columns of `keep`, each with a type that holds the values of all shards."""
    made_from: list[ShardName] = []
    """Shards in the cache that one of its own was cut from. They spare another `holdout` the tokenizing."""
    serving: list[Serving] = []
    """The template and the stops of its documents. Stores that are joined may bring several."""

    @property
    def has_weights(self) -> bool:
        """Whether any trained token has a weight other than 1."""
        return any(shard.weights for shard in self.shards)

    @property
    def format(self) -> int:
        """The oldest store format whose readers get all of it."""
        return WITH_WEIGHTS if self.has_weights else FORMAT

    def origin(self, shard: int, file: int, line: int) -> tuple[str, int]:
        """The name of a file and the line in it, from the numbers that a shard has for them."""
        entry = self.shards[shard]
        return self.files[entry.file + file], entry.line + line


def extents_file(manifest: Manifest, split: str) -> str:
    """The name of a split's table of extents. It has a number, because a split's name is the user's text."""
    return f"extents-{sorted(manifest.splits).index(split)}.npy"


def read_manifest(folder: Location) -> Manifest:
    """Reads a store's manifest, and raises Damaged unless its numbers agree with each other."""
    path = folder / "manifest.json"
    manifest, _ = unseal(path, Manifest)
    for name, split in manifest.splits.items():
        first, stop = split.shards
        shards = manifest.shards[first:stop]
        whole = sum(shard.documents for shard in shards), sum(shard.tokens for shard in shards)
        if split.extents is None:
            sound = whole == (split.documents, split.tokens)
        else:
            sound = len(split.extents.shape) == 2 and split.extents.shape[0] > 1 and split.extents.shape[1] == 7
            sound &= split.extents.dtype == "int64" and split.documents <= whole[0] and split.tokens <= whole[1]
        sound &= 0 < split.documents <= split.tokens < 1 << 60
        if not sound or not first < stop <= len(manifest.shards):
            raise Damaged(path, f'the split "{name}" does not match the shards')
    if not manifest.splits:
        raise Damaged(path, "it has no split")
    if any(shard.trained > shard.tokens or shard.documents > shard.tokens for shard in manifest.shards):
        raise Damaged(path, "the counts of a shard do not fit together")
    if manifest.bos_id is not None and manifest.bos_id >= manifest.tokenizer.vocab_size:
        raise Damaged(path, "its bos_id is not in its vocabulary")
    return manifest
