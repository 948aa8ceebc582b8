"""The tokenizer of a run as a model is to be served with it: with the template and the stops that were trained."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import msgspec

from tokenloom.errors import printable
from tokenloom.kinds.table import PLAIN, kind_named
from tokenloom.sources.open_run import OpenRun
from tokenloom.sources.standalone_template import standalone
from tokenloom.store.serving import Serving
from tokenloom.store.vocabulary import Vocabulary
from tokenloom.tokenizer.huggingface_tokenizer import HuggingFaceTokenizer
from tokenloom.tokenizer.pipeline import AddedToken
from tokenloom.tokenizer.transformers_format import NotWritable, as_huggingface, own_templates, to_files


@dataclass(frozen=True)
class TrainedTokenizer:
    """A run's tokenizer, and what its training sources agree on."""

    tokenizer: HuggingFaceTokenizer
    chat: Serving | None
    """None if no source has a template."""
    stops: list[int]
    """The ids that end an answer or a text. Those of answers come first, and the tokenizer's own EOS last."""
    start: tuple[int, ...] | None = None
    """The ids before each text, where all sources have the same and the tokenizer would put others."""

    @classmethod
    def of(cls, run: OpenRun) -> Self:
        """Raises NotWritable if transformers cannot run the tokenizer, or if the run has no one template."""
        if run.vocabulary is None or not run.vocabulary.has_tokenizer:
            raise NotWritable("Neither the recipe nor a store names a tokenizer, so none can be saved. Set tokenizer.")
        tokenizer = as_huggingface(run.vocabulary.load())
        trained = [name for name, one in run.ungrouped.items() if "train" in one.folder.manifest.splits]
        found = [(name, serving) for name in trained or run.ungrouped for serving in _serving_of(run, name)]
        chats = [(name, serving) for name, serving in found if serving.templates]
        stops = [stop for _, serving in chats + found for stop in serving.stops]
        if tokenizer.eos_id is not None:
            stops.append(tokenizer.eos_id)
        start = None if chats else _start_of_texts(run, trained, tokenizer)
        return cls(tokenizer, _common(chats) if chats else None, list(dict.fromkeys(stops)), start)

    def files(
        self, settings: Mapping[str, Any] | None = None, more_tokens: Sequence[AddedToken] = ()
    ) -> dict[str, str]:
        """The text of each file, by its path. `settings` go into tokenizer_config.json."""
        # Servers stop at the EOS of the tokenizer. transformers makes that a control token, so it has to be one.
        controls = {number: token for token, number in self.tokenizer.control_tokens.items()}
        settings = dict(settings or {})
        if self.stops and self.stops[0] in controls:
            settings["eos_token"] = controls[self.stops[0]]
        templates = own_templates(self.tokenizer)
        if self.chat is not None:
            named = self.tokenizer.named_tokens | settings
            templates = {use: standalone(one, self.chat, named) for use, one in self.chat.templates.items()}
        return to_files(self.tokenizer, templates, settings, more_tokens, self.start)


def _start_of_texts(run: OpenRun, names: list[str], tokenizer: HuggingFaceTokenizer) -> tuple[int, ...] | None:
    """A store without a BOS may have it among its ids, so only `bos: false` says that there is none."""
    manifests = [run.ungrouped[name].folder.manifest for name in names]
    ids = {manifest.bos_id for manifest in manifests}
    if len(ids) != 1 or any(kind_named(manifest.kind) is not PLAIN for manifest in manifests):
        return None
    if (bos := ids.pop()) is not None:
        return None if tokenizer.wrap[0][:1] == (bos,) else (bos,)
    is_off = all(run.stores.recipe.sources[name].bos is False for name in names)
    return () if is_off and tokenizer.wrap[0] == (tokenizer.bos_id,) else None


def _serving_of(run: OpenRun, name: str) -> list[Serving]:
    """What the source's stores record. Where they record nothing, it follows from the source's keys."""
    files = run.ungrouped[name].folder
    vocabulary = Vocabulary.of_store(name, files)
    if files.manifest.serving or not vocabulary.has_tokenizer:
        return files.manifest.serving
    recipe = run.stores.recipe
    source = recipe.sources[name]
    if source.tokens is not None:
        return []
    found = kind_named(files.manifest.kind).serving(
        source, vocabulary.load().definition, recipe.folder_of("template", name)
    )
    if found is not None and found.templates and source.store is not None:
        raise NotWritable(
            printable(f'Source "{name}": its store does not record its chat template. Prepare it again from its data.')
        )
    return [] if found is None else [found]


def _common(chats: list[tuple[str, Serving]]) -> Serving:
    """The first source's, with only those defaults that all sources have. Raises if their templates differ."""
    (one, first), *others = chats
    for other, serving in others:
        if serving.templates["default"].text != first.templates["default"].text:
            who = f'The stores of source "{one}"' if one == other else f'Sources "{one}" and "{other}"'
            raise NotWritable(
                printable(f"{who} have different chat templates, and a tokenizer has one. Give them the same template.")
            )
        arguments = first.arguments.items()
        first = msgspec.structs.replace(
            first,
            templates=serving.templates | first.templates,
            system=first.system if first.system == serving.system else None,
            arguments={key: value for key, value in arguments if (key, value) in serving.arguments.items()},
        )
    return first
