"""Chooses a source's layout from its keys, and refuses keys that the layout would ignore."""

from dataclasses import dataclass
from typing import Any

from tokenloom.errors import TokenloomError
from tokenloom.order.concat import Concat
from tokenloom.order.layout import Layout, LayoutContext
from tokenloom.order.pack import Pack, PackInBlocks
from tokenloom.order.random import Random
from tokenloom.order.shuffles import SHUFFLES
from tokenloom.order.windows import Windows
from tokenloom.recipe import Crop, Source


@dataclass(frozen=True)
class LayoutOptions:
    """A source's layout keys, with the defaults filled in. A kind with a layout of its own has a subclass."""

    layout: str
    isolate: bool
    overflow: str
    crop: Crop | None = None

    @property
    def facts(self) -> dict[str, Any]:
        """What saved states record of it, which may never change."""
        crop = self.crop and [self.crop.probability, self.crop.min_remaining]
        return {"layout": self.layout, "isolate": self.isolate, "overflow": self.overflow, "crop": crop}

    def make_layout(self, setting: LayoutContext, bos_id: int | None) -> Layout:
        if self.layout == "concat":
            return Concat(setting, self.isolate)
        if self.layout == "random":
            if bos_id is None:
                raise TokenloomError(
                    f'Source "{setting.name}": layout: random starts each row with BOS. Set bos: true.'
                )
            return Random(setting, self.isolate, bos_id)
        if self.layout == "windows" or setting.documents.count == 1:  # one document packs into its windows
            return Windows(setting, self.overflow, self.crop)
        return (PackInBlocks if SHUFFLES[setting.shuffle].is_local else Pack)(setting, self.overflow)


def layout_options(source: Source, layout: str, overflow: str, training: bool, augment: bool) -> LayoutOptions:
    """`layout` and `overflow` are the kind's defaults. The latter is for layouts that keep documents whole."""
    layout = source.layout or layout
    whole = layout in ("pack", "windows")
    wrong = None
    if source.crop is not None and layout != "windows":
        wrong = "crop needs layout: windows"
    elif source.isolate is False and whole:
        wrong = "isolate: false needs layout: concat or random"
    elif source.overflow not in (None, "split") and not whole:
        wrong = f"overflow: {source.overflow} needs layout: pack or windows"
    if wrong:
        raise TokenloomError(f"{wrong}, and its layout is {layout}. Change one of the two.")
    return LayoutOptions(
        layout="concat" if layout == "random" and not training else layout,
        isolate=whole or bool(source.isolate),
        overflow=source.overflow or (overflow if whole else "split"),
        crop=source.crop if training and augment else None,
    )
