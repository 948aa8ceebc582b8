"""The loader's `only`: which of a recipe's sources a held-out split serves, and for how many steps."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from tokenloom.errors import TokenloomError, nearest
from tokenloom.sources.open_source import OpenSource


@dataclass(frozen=True)
class Only:
    """Names of sources or groups, and the most steps to serve of them."""

    names: tuple[str, ...]
    steps: int | None

    @classmethod
    def of(cls, only: object, split: str, steps: object) -> Self:
        """Checks the loader's arguments. A `steps` that is no number sets no limit."""
        names = [only] if isinstance(only, str) else only
        if not isinstance(names, list | tuple | set | frozenset) or not all(isinstance(name, str) for name in names):
            raise TokenloomError(f"only takes the name of a source, or a list of names (got {only!r:.80}).")
        if not names:
            raise TokenloomError("only is empty, so nothing would be served. Name a source, or leave it out.")
        if split == "train":
            raise TokenloomError(
                'only is for held-out splits, since shares, phases and epochs are those of all sources. Pass split="'
                'validation". To train on fewer sources, take the others out of the recipe, or give them share: 0.'
            )
        return cls(tuple(sorted(names)), steps if isinstance(steps, int) else None)

    def choose(self, split: str, offered: Mapping[str, list[str]], opened: Mapping[str, OpenSource]) -> list[str]:
        """The named sources that have the split. `offered` has the splits of each source or group, in their order."""
        wholes = {name: (opened[name].group_of if name in opened else None) or name for name in offered}
        known = dict.fromkeys([*wholes.values(), *wholes])
        for name in self.names:
            if name not in known:
                raise TokenloomError(f'only: no source is named "{name}". {nearest(name, known):.300}')
        having = [name for name, splits in offered.items() if split in splits]
        chosen = [name for name in having if name in self.names or wholes[name] in self.names]
        if not chosen:
            raise TokenloomError(
                f'only: "{self.names[0]}" has no "{split}" split. Give it one, or choose from: '
                f"{', '.join(having):.300}."
            )
        return chosen
