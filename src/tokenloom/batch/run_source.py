"""One source as a run sees it: its documents, their layout, and what its kind has derived from them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tokenloom.errors import TokenloomError

if TYPE_CHECKING:  # these bring numba, which preparing does not need
    from tokenloom.order.layout import Layout
    from tokenloom.order.layouts import LayoutOptions
    from tokenloom.store.document_index import DocumentIndex
    from tokenloom.store.files import StoreFiles
    from tokenloom.store.synthetic import Synthetic


class TablesMissing(TokenloomError):
    """The cache lacks a costly table, and this process may not build it."""


class Tables:
    """What a kind derives from a whole store under the recipe's keys, and keeps in the cache. By default, nothing."""

    @property
    def facts(self) -> dict[str, Any]:
        """What saved states record of them, which may never change."""
        return {}

    @property
    def counts(self) -> dict[str, int]:
        """To be listed beside the store's own counts."""
        return {}

    @property
    def cut_per_pass(self) -> dict[str, int]:
        """To be listed beside what the layout cuts."""
        return {}

    def label_names(self) -> list[str] | None:
        """The classes that a row's target counts, if it is one."""
        return None

    def unknown_tokens(self) -> tuple[int, int]:
        """Among their tokens: the unknown ones, and all."""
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

    @property
    def fetches_blocks(self) -> bool:
        """Whether its tokens are downloaded a block at a time."""
        return self.files is not None and self.files.fetches_blocks

    @property
    def facts(self) -> dict[str, Any]:
        """All about it that decides its rows. Saved states hold these, so they may never change."""
        return {"data": self.fingerprint[:16]} | self.options.facts | self.tables.facts
