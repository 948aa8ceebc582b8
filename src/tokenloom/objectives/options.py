"""Turns a source's `objective` into its layout, and refuses what an objective cannot go with."""

from dataclasses import dataclass
from typing import Any

from tokenloom.errors import TokenloomError
from tokenloom.objectives.base import SourceObjective
from tokenloom.objectives.source_tokens import SourceTokens
from tokenloom.objectives.table import OBJECTIVES
from tokenloom.order.framing import FramedLayout
from tokenloom.order.layout import Layout, LayoutContext
from tokenloom.order.layouts import LayoutOptions
from tokenloom.recipe import Recipe, Source
from tokenloom.store.document_index import DocumentIndex
from tokenloom.store.vocabulary import Vocabulary


@dataclass(frozen=True, kw_only=True)
class ObjectiveOptions(LayoutOptions):
    """The layout keys of a source that has an objective."""

    objective: dict[str, Any]
    vocabulary: Vocabulary

    def make_layout(self, setting: LayoutContext, bos_id: int | None) -> Layout:
        try:
            objective = self._make_objective(setting)
        except TokenloomError as error:
            if type(error) is not TokenloomError:  # callers repair a damaged store, and know it by its type
                raise
            raise TokenloomError(f'Source "{setting.name}": objective: {self.objective["name"]}: {error}') from None
        make_inner = super().make_layout
        return FramedLayout(setting, objective, lambda inner: make_inner(inner, bos_id))

    def _make_objective(self, setting: LayoutContext) -> SourceObjective:
        index = setting.documents
        assert isinstance(index, DocumentIndex)
        if index.masked:
            raise TokenloomError(
                "these documents have a loss mask, which it cannot keep. Remove objective, or prepare them without one."
            )
        for name, kept in index.kept.types.items():
            if kept.per != "document":
                raise TokenloomError(
                    f'the column "{name}" has a value for each next token, and these rows have other targets. Remove '
                    "it from keep, or remove objective."
                )
        settings = dict(self.objective)
        chosen = OBJECTIVES[settings.pop("name")]
        objective = chosen(chosen.keys.model_validate(settings), SourceTokens(self.vocabulary, index))
        if objective.cut.stride(setting.seq_len) < 1:
            least = setting.seq_len - objective.cut.stride(setting.seq_len) + 1
            raise TokenloomError(f"its own tokens leave no room for text. Set seq_len to {least} or more.")
        return objective


def objective_options(source: Source, vocabulary: Vocabulary | None) -> ObjectiveOptions:
    assert source.objective is not None
    name = source.objective["name"]
    if source.synthetic is not None or vocabulary is None:
        raise TokenloomError(f"objective: {name} needs documents, and synthetic tokens have none. Remove it.")
    layout = source.layout or OBJECTIVES[name].default_layout
    wrong = None
    if layout not in ("pack", "windows"):
        wrong = f"layout: {layout}"
    elif source.isolate is False:
        wrong = "isolate: false"
    elif source.crop is not None:
        wrong = "crop"
    if wrong:
        raise TokenloomError(f"objective: {name} acts on whole, isolated pieces of documents. Remove {wrong}.")
    return ObjectiveOptions(layout, True, source.overflow or "split", objective=source.objective, vocabulary=vocabulary)


def check_one_batch(recipe: Recipe) -> None:
    """Raises if some sources train the next token and others do not, since no model and no loss suits both."""
    found = {}
    for name, source in recipe.ordered():
        chosen = source.objective and source.objective["name"]
        found[not chosen or OBJECTIVES[chosen].predicts_next] = name, chosen
    if len(found) > 1:
        name, chosen = found[False]
        raise TokenloomError(
            f'source "{name}" has objective: {chosen} and "{found[True][0]}" trains the next token, which cannot share '
            f"a batch. Set objective: {chosen} on every source, or give each its own recipe."
        )
