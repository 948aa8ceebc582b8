"""The tables of one source of choices, under the recipe's wording, length limits and encoder."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from tokenloom.arrays import Array, Ints
from tokenloom.errors import TokenloomError, nearest
from tokenloom.hashing import digest
from tokenloom.recipe import Recipe
from tokenloom.recipe.keys import MaxLength
from tokenloom.store import choices
from tokenloom.store.cache import Build, Cache
from tokenloom.store.shard import Shard
from tokenloom.store.store import Folder
from tokenloom.tables import strings
from tokenloom.tables.frozen import FrozenEncoder
from tokenloom.tables.ids import Wrap, tokenize
from tokenloom.tokenizer import Tokenizer

_USUAL_LIMIT = 512


@dataclass(frozen=True)
class Table:
    """The distinct questions, or choices. Entry k + 1 belongs to keys[k], and has ids[edges[k + 1]:edges[k + 2]]."""

    keys: Ints
    ids: Array
    edges: Ints
    cut: Ints
    checksum: Array
    states: Array | None = None
    pooled: Array | None = None

    def entries(self, keys: Ints) -> Ints:
        return np.searchsorted(self.keys, keys) + 1

    @functools.cached_property
    def longest(self) -> int:
        return int(np.diff(self.edges).max())


class Tables:
    def __init__(
        self,
        name: str,
        recipe: Recipe,
        folder: Folder,
        cache: Cache,
        tokenizer: Callable[[], Tokenizer],
        encoder: FrozenEncoder | None,
    ) -> None:
        self.name, self._source, self.folder = name, recipe.sources[name], folder
        self._cache, self._tokenizer, self._encoder = cache, tokenizer, encoder
        self.given_limits = given = self._source.max_length or MaxLength()
        self.limits = {part: getattr(given, part) or recipe.seq_len or _USUAL_LIMIT for part in MaxLength.model_fields}
        self._strings = self._cached("strings", lambda _: strings.collect(folder))
        self.most_choices = int(self._strings["most"][0])
        self.wrap = Wrap(**self._cached("wrap", self._find_wrap))
        self._worded = self._reword()
        self.questions, self.choices = self._table("question"), self._table("choice")
        self.labels = self.choices.entries(self._strings["labels"])
        """The entries of the distinct labels, in their order."""
        self.state_room = self.wrap.room(self.limits["state"], "state")
        self._state = self._cached(["state", self.state_room], self._measure_state)["lengths"]

    def _cached(self, what: object, build: Build) -> dict[str, Array]:
        manifest = self.folder.manifest
        content = [manifest.tokenizer.fingerprint, [shard.checksum for shard in manifest.shards]]
        return self._cache.index(manifest.splits[min(manifest.splits)].fingerprint, [content, what], build)

    def _find_wrap(self, allocate: object) -> dict[str, Array]:
        before, after = self._tokenizer().wrap
        return {"before": np.array(before, np.int64), "after": np.array(after, np.int64)}

    def _reword(self) -> list[str] | None:
        """The function is called at each start, on each distinct choice, so it needs no fingerprint."""
        wording: Any = self._source.labels
        if wording is None:
            return None
        stored = strings.texts(self._strings, "choice")
        if not callable(wording):
            if not isinstance(wording, dict):
                raise TokenloomError(f'Source "{self.name}": labels is a map of label to wording, or a function.')
            wording = {str(key).lower() if isinstance(key, bool) else str(key): text for key, text in wording.items()}
            for label in sorted(wording.keys() - set(stored)):
                raise TokenloomError(
                    f'Source "{self.name}": labels: no choice is "{label}". {nearest(label, stored[:999]):.300}'
                )
        worded = [wording(text) if callable(wording) else wording.get(text, text) for text in stored]
        for text, new in zip(stored, worded, strict=True):
            if not isinstance(new, str):
                raise TokenloomError(f'Source "{self.name}": labels turns "{text}" into {new!r:.60}. Make it text.')
        return worded

    def texts(self, name: str) -> list[str]:
        """Of the questions or choices as the model gets them, in the order of their keys."""
        return self._worded if name == "choice" and self._worded is not None else strings.texts(self._strings, name)

    def _table(self, name: str) -> Table:
        room = self.wrap.room(self.limits[name], name)
        what = [name, room, digest(self._worded) if name == "choice" else None]

        def make_ids(allocate: object) -> dict[str, Array]:
            made = tokenize(self.texts(name), self._tokenizer(), self.wrap, room, False)
            checksum = xxhash.xxh3_64_digest(made["ids"].tobytes() + made["edges"].tobytes())
            return made | {"checksum": np.frombuffer(checksum, np.uint8)}

        found, encoder = self._cached(what, make_ids), self._encoder
        if encoder is not None and f"{name}s" in encoder.keys.of:
            ids, edges = found["ids"], found["edges"]
            found |= self._cached([what, encoder.key], lambda new: encoder.build(ids, edges, self.texts(name), new))
        return Table(self._strings[f"{name}_keys"], **found)

    def _measure_state(self, allocate: object) -> dict[str, Array]:
        """Over the state's texts: the longest, how many are too long, and the tokens that those lose."""
        longest = cut = lost = 0
        for number in range(len(self.folder.manifest.shards)):
            shard = Shard.open(self.folder.shard_path(number))
            for part in choices.text_parts(shard):
                lengths = shard.array(f"length_{part}")
                over = np.maximum(lengths - self.state_room, 0)
                longest = max(longest, int((lengths - over).max(initial=0)))
                cut, lost = cut + int(np.count_nonzero(over)), lost + int(over.sum())
        return {"lengths": np.array([longest + len(self.wrap.before) + len(self.wrap.after), cut, lost])}

    @property
    def longest_state(self) -> int:
        return int(self._state[0])

    def truncated(self) -> dict[str, tuple[int, int]]:
        """For states, distinct questions and distinct choices: how many are cut, and the tokens that they lose."""
        cuts = {"state": self._state[1:], "question": self.questions.cut, "choice": self.choices.cut}
        return {name: (int(cut[0]), int(cut[1])) for name, cut in cuts.items()}

    def surprises(self) -> Iterator[str]:
        for name, (texts, tokens) in self.truncated().items():
            if texts:
                yield (
                    f"{texts:,} {'distinct ' * (name != 'state')}{name}s are longer than {self.limits[name]} tokens and "
                    f"lose {tokens:,} in all. To keep them whole, raise max_length: {{{name}: N}}."
                )

    @property
    def facts(self) -> dict[str, Any]:
        """All that decides its batches besides its rows. Saved states hold these, so they may never change."""
        texts = [table.checksum.tobytes().hex() for table in (self.questions, self.choices)]
        encoder = self._encoder and digest(self._encoder.key, sorted(self._encoder.keys.of))[:16]
        found = {"wording": digest(texts, self._strings["labels"].tolist())[:16], "max_length": self.limits}
        return found | {"encoder": encoder}
