"""The tables of one source of choices, under the recipe's wording, length limits and encoder."""

import functools
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from tokenloom.arrays import Array, Ints
from tokenloom.batch.run_source import Tables, TablesMissing
from tokenloom.cache.cache import Allocate
from tokenloom.errors import TokenloomError, nearest
from tokenloom.hashing import digest
from tokenloom.kinds.choices import stored
from tokenloom.kinds.choices.keys import ChoiceRowKeys, MaxLength
from tokenloom.kinds.choices.tables import strings
from tokenloom.kinds.choices.tables.frozen import OWN_POOLING, FrozenEncoder
from tokenloom.kinds.choices.tables.ids import Wrap, tokenize
from tokenloom.kinds.choices.tables.table_cache import TableCache
from tokenloom.kinds.kind import TableRequest
from tokenloom.kinds.token_checks import count_unknown
from tokenloom.store.paged import IndexArray
from tokenloom.store.vocabulary import stored_tokenizer

_DEFAULT_MAX_LENGTH = 512


@dataclass(frozen=True)
class Table:
    """The distinct questions, or choices. Entry k + 1 belongs to keys[k], and has ids[edges[k + 1]:edges[k + 2]]."""

    keys: IndexArray
    ids: IndexArray
    edges: IndexArray
    cut: IndexArray
    checksum: IndexArray
    states: IndexArray | None = None
    pooled: IndexArray | None = None
    own_pooling: IndexArray | None = None

    @property
    def digest(self) -> str:
        """A checksum of the ids of all entries."""
        return self.checksum[:].tobytes().hex()

    def entries(self, keys: Ints) -> Ints:
        """The entry for each string key."""
        return self.keys.searchsorted(keys) + 1

    @functools.cached_property
    def longest(self) -> int:
        return int(np.diff(self.edges[:]).max())


class ChoiceTables(Tables):
    """The distinct questions and choices of one store, as ids and as the frozen encoder's states."""

    def __init__(self, request: TableRequest, encoder: FrozenEncoder | None) -> None:
        recipe = request.recipe
        self.name = name = request.name
        self.folder = files = request.files
        self._keys = ChoiceRowKeys.read(recipe.sources[name])
        self._cache = TableCache(request.cache, files.manifest)
        self._tokenizer = functools.partial(stored_tokenizer, files)
        self._encoder = encoder
        self._build = request.build
        self._recipe_file = recipe.file
        self.given_limits = given = self._keys.max_length or MaxLength()
        self.limits = {
            part: getattr(given, part) or recipe.seq_len or _DEFAULT_MAX_LENGTH for part in MaxLength.model_fields
        }
        self._strings = self._cache.own("texts", lambda _: strings.collect(name, files))
        self.most_choices = int(self._strings["most"][0])
        wrap = self._cache.own("wrap", self._find_wrap)
        self.wrap = Wrap(wrap["before"][:], wrap["after"][:])
        self._worded = self._reword()
        self.questions = self._table("question")
        self.choices = self._table("choice")
        self.labels = self.choices.entries(self._strings["labels"][:])
        """The entries of the distinct labels, in their order."""
        self.state_room = self.wrap.room(self.limits["state"], "state")
        self._state_lengths = self._cache.own(["state", self.state_room], self._measure_state)["lengths"]
        if encoder is not None:
            encoder.release()

    def _find_wrap(self, allocate: object) -> dict[str, Array]:
        before, after = self._tokenizer().wrap
        return {"before": np.array(before, np.int64), "after": np.array(after, np.int64)}

    def _reword(self) -> list[str] | None:
        """Applies the `labels` key to every distinct choice, or returns None if it is unset.

        A function there is called at each start, so it needs no fingerprint.
        """
        wording: Any = self._keys.labels
        if wording is None:
            return None
        originals = strings.texts(self._strings, "choice")
        if not callable(wording):
            if isinstance(wording, list | tuple):  # names for the labels 0, 1, 2 and so on
                wording = {number: text for number, text in enumerate(wording) if str(number) in originals} or None
            if not isinstance(wording, Mapping):
                raise TokenloomError(
                    f'Source "{self.name}": labels is a map of label to wording, a function, or a list of names for '
                    "the labels 0, 1, 2 and so on. To fix the choices of every row, set choices."
                )
            wording = {str(key).lower() if isinstance(key, bool) else str(key): text for key, text in wording.items()}
            if unknown := wording.keys() - set(originals):
                label = min(unknown)
                raise TokenloomError(
                    f'Source "{self.name}": labels: no choice is "{label}". {nearest(label, originals[:999]):.300}'
                )
        worded = [wording(text) if callable(wording) else wording.get(text, text) for text in originals]
        for text, new in zip(originals, worded, strict=True):
            if not isinstance(new, str):
                raise TokenloomError(f'Source "{self.name}": labels turns "{text}" into {new!r:.60}. Make it text.')
        return worded

    def texts(self, name: str) -> list[str]:
        """The questions or the choices as the model gets them, in the order of their keys."""
        return self._worded if name == "choice" and self._worded is not None else strings.texts(self._strings, name)

    def label_names(self) -> list[str]:
        """The distinct labels as the data spells them, in their order."""
        return self.choice_names(self.labels)

    def choice_names(self, entries: Ints) -> list[str]:
        """These entries of the table of choices, as the data spells them."""
        originals = strings.texts(self._strings, "choice")
        return [originals[entry - 1] for entry in entries.tolist()]

    def named(self, choices: list[str]) -> list[str]:
        """These choices, with the names that a list under `labels` gives the numbers among them."""
        if not isinstance(names := self._keys.labels, list | tuple):
            return choices
        by_number = {str(number): name for number, name in enumerate(names)}
        return [by_number.get(choice, choice) for choice in choices]

    def _table(self, name: str) -> Table:
        """Loads or builds the table for `name`, "question" or "choice"."""
        room = self.wrap.room(self.limits[name], name)
        cache_key = [name, room, digest(self._worded) if name == "choice" else None]

        def make_ids(allocate: object) -> dict[str, Array]:
            made = tokenize(self.texts(name), self._tokenizer(), self.wrap, room, bool(self._strings["parse"][0]))
            checksum = xxhash.xxh3_64_digest(made["ids"].tobytes() + made["edges"].tobytes())
            return made | {"checksum": np.frombuffer(checksum, np.uint8)}

        found = self._cache.own(cache_key, make_ids)
        encoder = self._encoder
        if encoder is not None and f"{name}s" in encoder.keys.of:
            found = {**found, **self._encoded(name, found, encoder)}
        return Table(self._strings[f"{name}_keys"], **found)

    def _encoded(self, name: str, table: Mapping[str, IndexArray], encoder: FrozenEncoder) -> Mapping[str, IndexArray]:
        """Loads the frozen encoder's outputs for a table, or computes them if this process may build."""

        def encode(allocate: Allocate) -> dict[str, Array]:
            if not self._build:
                file = self._recipe_file
                command = f"`tokenloom prepare {shlex.quote(str(file))}`" if file else "tl.prepare"
                raise TablesMissing(
                    f'Source "{self.name}": the encoder\'s table of its {name}s is not in {self._cache.cache.root}. '
                    f"Run {command} first."
                )
            vocab_size = self.folder.manifest.tokenizer.vocab_size
            return encoder.build(table["ids"][:], table["edges"][:], self.texts(name), vocab_size, allocate)

        texts = digest(self.texts(name)) if encoder.keys.takes == "text" else None
        own = [OWN_POOLING] if encoder.may_pool_itself else []
        return self._cache.shared([table["checksum"][:].tobytes().hex(), texts, encoder.key, *own], encode)

    def _measure_state(self, allocate: object) -> dict[str, Array]:
        """Measures the state's texts: the longest after truncation, how many are cut, and the tokens that they lose."""
        longest = cut = lost = 0
        for number in range(len(self.folder.manifest.shards)):
            shard = self.folder.shard(number)
            for part in stored.text_parts(shard):
                lengths = shard.checked(f"length_{part}")
                over = np.maximum(lengths - self.state_room, 0)
                longest = max(longest, int((lengths - over).max(initial=0)))
                cut = cut + int(np.count_nonzero(over))
                lost = lost + int(over.sum())
        return {"lengths": np.array([longest + len(self.wrap.before) + len(self.wrap.after), cut, lost])}

    @property
    def longest_state(self) -> int:
        return int(self._state_lengths[0])

    def truncated(self) -> dict[str, tuple[int, int]]:
        """For states, distinct questions and distinct choices: how many are cut, and the tokens that they lose."""
        cuts = {"state": self._state_lengths[1:], "question": self.questions.cut, "choice": self.choices.cut}
        return {name: (int(cut[0]), int(cut[1])) for name, cut in cuts.items()}

    @property
    def counts(self) -> dict[str, int]:
        """The nonzero counts of truncated texts and tokens, which depend on the recipe and so are not stored."""
        cut = self.truncated()
        found = {f"{name}s_truncated": texts for name, (texts, _) in cut.items()}
        found["tokens_truncated"] = sum(tokens for _, tokens in cut.values())
        return {name: count for name, count in found.items() if count}

    def unknown_tokens(self) -> tuple[int, int]:
        """Among the tokens of the distinct questions and choices that a model gets: the unknown ones, and all."""
        as_text = self._encoder.keys.of if self._encoder and self._encoder.keys.takes == "text" else frozenset()
        tables = [t for name, t in (("questions", self.questions), ("choices", self.choices)) if name not in as_text]

        def count(allocate: object) -> dict[str, Array]:
            return {"count": np.array([sum(count_unknown(table.ids[:], self._tokenizer()) for table in tables)])}

        found = self._cache.own(["unknown", [table.digest for table in tables]], count)
        return int(found["count"][0]), sum(len(table.ids) for table in tables)

    @property
    def cut_per_pass(self) -> dict[str, int]:
        """Counts of truncated texts, over all splits. Each distinct question and choice counts once."""
        names = {"state": "states", "question": "distinct_questions", "choice": "distinct_choices"}
        return {f"{names[name]}_truncated": texts for name, (texts, _) in self.truncated().items()}

    def warnings(self) -> Iterator[str]:
        if count := self.folder.manifest.counts.get(stored.MINUS_ONE):
            yield f"{count:,} records have the label -1, which is read as none. If it is a class, set answer_as: text."
        manifest = self.folder.manifest
        unused = self._strings["unused"][:].tobytes().decode()
        rows = sum(shard.documents for shard in manifest.shards)
        if unused and manifest.counts.get("unlabelled") == rows:
            yield f"no record has an answer, and these fields are not used: {unused}. Set fields: {{answer: NAME}}."
        for name, (texts, tokens) in self.truncated().items():
            if texts:
                what = "states" if name == "state" else f"distinct {name}s"
                yield (
                    f"{texts:,} {what} are longer than {self.limits[name]} tokens "
                    f"and lose {tokens:,} in all. To keep them whole, raise max_length: {{{name}: N}}."
                )

    @property
    def facts(self) -> dict[str, Any]:
        """The values besides the rows that decide batches. Saved states hold these, so their form may never change."""
        texts = [table.digest for table in (self.questions, self.choices)]
        encoder = self._encoder and self._encoder.state_fact
        found: dict[str, Any] = {
            "wording": digest(texts, self._strings["labels"][:].tolist())[:16],
            "max_length": self.limits,
        }
        if self.questions.own_pooling is not None or self.choices.own_pooling is not None:
            found["pooling"] = "the encoder's own"
        return found | {"encoder": encoder}
