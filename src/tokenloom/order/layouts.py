"""Chooses a source's layout from its keys, and refuses keys that the layout would ignore."""

from dataclasses import dataclass

from tokenloom.errors import TokenloomError
from tokenloom.kinds.pairs.layout import Pairs
from tokenloom.order.concat import Concat
from tokenloom.order.layout import Layout, Setting
from tokenloom.order.pack import Pack, PackInBlocks
from tokenloom.order.random import Random
from tokenloom.order.single import Single
from tokenloom.order.windows import Windows
from tokenloom.recipe import Crop, Source
from tokenloom.recipe.keys import CHOICE_BATCH_KEYS


@dataclass(frozen=True)
class Options:
    """A source's layout keys, with the defaults of its kind filled in."""

    layout: str
    isolate: bool
    overflow: str
    crop: Crop | None
    dropout: float = 0

    @classmethod
    def of(cls, name: str, source: Source, kind: str, training: bool, augment: bool) -> "Options":
        idle = ("layout", "isolate", "crop", "overflow") if kind == "choices" else CHOICE_BATCH_KEYS
        for key in sorted(source.given().keys() & idle):
            raise TokenloomError(f'Source "{name}": "{key}" means nothing to kind: {kind}. Remove it.')
        if kind == "choices":
            return cls("single", True, "truncate", None, source.choice_dropout if training and augment else 0)
        if kind == "pairs":
            for key, value in source.given().items():
                if key in ("layout", "isolate", "crop") or (key, value) == ("overflow", "split"):
                    raise TokenloomError(f'Source "{name}": a pair is one row, so {key}: {value} cannot be. Remove it.')
            return cls("pairs", True, source.overflow or "drop", None)
        layout = source.layout or ("concat" if kind == "text" else "pack")
        whole = layout in ("pack", "windows")
        wrong = None
        if source.crop is not None and layout != "windows":
            wrong = "crop needs layout: windows"
        elif source.isolate is False and whole:
            wrong = "isolate: false needs layout: concat or random"
        elif source.overflow not in (None, "split") and not whole:
            wrong = f"overflow: {source.overflow} needs layout: pack or windows"
        if wrong:
            raise TokenloomError(f'Source "{name}": {wrong}, and its layout is {layout}. Change one of the two.')
        overflow = source.overflow or ("drop" if whole and kind != "text" else "split")
        crop = source.crop if training and augment else None
        return cls(
            "concat" if layout == "random" and not training else layout, whole or bool(source.isolate), overflow, crop
        )


def make_layout(setting: Setting, options: Options, bos_id: int | None) -> Layout:
    if options.layout == "single":
        return Single(setting)
    if options.layout == "pairs":
        return Pairs(setting, options.overflow)
    if options.layout == "concat":
        return Concat(setting, options.isolate)
    if options.layout == "random":
        if bos_id is None:
            raise TokenloomError(f'Source "{setting.name}": layout: random starts each row with BOS. Set bos: true.')
        return Random(setting, options.isolate, bos_id)
    if options.layout == "windows" or setting.documents.count == 1:  # one document packs into its windows
        return Windows(setting, options.overflow, options.crop)
    return (Pack if setting.shuffle is True else PackInBlocks)(setting, options.overflow)
