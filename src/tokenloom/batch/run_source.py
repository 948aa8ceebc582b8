"""One source as a run sees it: its documents, their layout, and what its kind has derived from them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from tokenloom.errors import TokenloomError
from tokenloom.store.fingerprint import recorded

if TYPE_CHECKING:  # these bring numba, which preparing does not need
    from tokenloom.batch.objective import Objective
    from tokenloom.order.layout import Layout
    from tokenloom.order.layouts import LayoutOptions
    from tokenloom.store.document_index import DocumentIndex
    from tokenloom.store.files import StoreFiles
    from tokenloom.store.synthetic import Synthetic


class TablesMissing(TokenloomError):
    """The cache lacks a costly table, and this process may not build it."""


class Tables:
    """Data that a kind derives from a whole store under the recipe's keys, and caches. By default there is none."""

    @property
    def facts(self) -> dict[str, Any]:
        """The values that saved states record about the tables. Their form may never change."""
        return {}

    @property
    def counts(self) -> dict[str, int]:
        """Counts to report beside the store's own."""
        return {}

    @property
    def cut_per_pass(self) -> dict[str, int]:
        """Counts of what the tables truncate in each pass, to report beside what the layout cuts."""
        return {}

    def label_names(self) -> list[str] | None:
        """The class names, in the order of their ids, if targets are classes."""
        return None

    def unknown_tokens(self) -> tuple[int, int]:
        """The number of unknown tokens in the tables, and of all their tokens."""
        return 0, 0

    def warnings(self) -> Iterator[str]:
        return iter(())


@dataclass(frozen=True, kw_only=True)
class RunSource:
    """One split of one source, laid out in rows."""

    name: str
    files: "StoreFiles | None"
    """None for synthetic tokens."""
    index: "DocumentIndex | Synthetic"
    fingerprint: str
    options: "LayoutOptions"
    layout: "Layout"
    tables: Tables
    weighs_documents: bool = False

    @property
    def has_weights(self) -> bool:
        """Whether its targets may have other weights than 1."""
        return self.weighs_documents or (self.files is not None and self.files.manifest.has_weights)

    @property
    def fetches_blocks(self) -> bool:
        """Whether its tokens are downloaded a block at a time."""
        return self.files is not None and self.files.fetches_blocks

    @property
    def objective(self) -> "Objective | None":
        """None where it trains the next token of its documents as they are."""
        return cast("Objective | None", self.layout.framing)

    @property
    def objective_facts(self) -> dict[str, Any] | None:
        """The name and the settings of its objective."""
        return None if self.objective is None else {"name": self.objective.name} | self.objective.settings

    @property
    def facts(self) -> dict[str, Any]:
        """Every value that decides this source's rows. Saved states hold these, so their form may never change."""
        facts = {"data": recorded(self.fingerprint)} | self.options.facts | self.tables.facts
        if self.layout.setting.align > 1:
            facts["align"] = self.layout.setting.align
        if self.weighs_documents:
            facts["weigh"] = "documents"
        return facts if self.objective is None else facts | {"objective": self.objective_facts}
