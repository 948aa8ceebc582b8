"""The open store of one source."""

from dataclasses import dataclass, field

from tokenloom.batch.run_source import Tables
from tokenloom.select.selection import Removal
from tokenloom.store.files import StoreFiles


@dataclass(frozen=True)
class OpenSource:
    """The store of one source, with all its splits."""

    folder: StoreFiles
    hit: bool
    built: int = 0
    """Shards that this process wrote for it."""
    tables: Tables = field(default_factory=Tables)
    removals: list[Removal] = field(default_factory=list)
    """What selections took out when it was opened, in their order."""
    group_of: str | None = None
    """The source that it is a group of."""
