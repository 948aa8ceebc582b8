"""The keys at the top of a recipe, but for its sources. docs/reference/recipe.md says what each one means."""

from collections import Counter
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from tokenloom.recipe.key_groups import KeyGroup, Stage, registered_groups
from tokenloom.recipe.phases import Phase, SkippedSteps
from tokenloom.recipe.values import Count, SeqLen, Text, no_flag, path_as_text


def _control_tokens(tokens: tuple[str, ...]) -> tuple[str, ...]:
    for token in tokens:
        if len(token) < 2 or token != token.strip() or not token.isprintable():
            raise ValueError(f"a token has two or more printable characters, and no space at its ends (got {token!r})")
    if twice := [token for token, count in Counter(tokens).items() if count > 1]:
        raise ValueError(f"{twice[0]!r} is listed twice. Keep one")
    return tokens


class RunKeys(KeyGroup):
    """What holds for all sources: the tokenizer, the shape and order of batches, and the cache."""

    stage: ClassVar[Stage] = "run"

    tokenizer: Annotated[Any, BeforeValidator(path_as_text)] = None
    add_tokens: Annotated[tuple[str, ...], AfterValidator(_control_tokens)] = ()
    seq_len: SeqLen | None = None
    max_seq_len: SeqLen | None = None
    batch_size: Count | None = None
    seed: Annotated[int, BeforeValidator(no_flag)] = 0
    epochs: Count | None = None
    steps: Count | Literal["forever"] | None = None
    total_tokens: Count | None = None
    drop_last: bool = False
    shuffle: bool | Literal["blocks", "documents", "lanes"] = True
    assign: Literal["interleave", "balanced", "nearby"] | None = None
    align: Count = 1
    bucket: Count | None = None
    share_of: Literal["targets", "rows"] = "targets"
    temperature: Annotated[float, BeforeValidator(no_flag), Field(ge=0.01, le=1e6)] = 1
    max_passes: Annotated[float, BeforeValidator(no_flag), Field(gt=0, le=1e9)] | None = None
    phases: tuple[Phase, ...] = ()
    skip_steps: SkippedSteps = frozenset()
    order_version: Literal[1, 2] = 2
    cache_dir: Text | None = None
    download_bytes: Annotated[Count, Field(ge=1 << 20)] | None = None
    shard_bytes: Annotated[Count, Field(ge=64)] = 64 << 20

    @classmethod
    def added_groups(cls) -> list[type[KeyGroup]]:
        return [group for group in registered_groups() if group.stage == "run"]
