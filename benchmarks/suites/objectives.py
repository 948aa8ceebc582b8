"""Loading with `fim` against plain `pack`, and with `mlm` against transformers' collator: one core.

A rate counts the positions that are no padding. The collator gets rows that are tokenized, cut and wrapped beforehand,
as tensors in memory, which it takes faster than lists or dicts.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.gpt2 import EOS_ID
from benchmarks.stopwatch import Sample, Stopwatch
from benchmarks.suite import TOKEN_RATE, Contestant, Goal, Setup, Suite
from benchmarks.suites.load import BATCH_SIZE, TIMED_TOKENS, open_tokens, write_store, write_tokens
from benchmarks.workspace import Workspace

# GPT-2 has none of these tokens, so some of its rarest stand in.
FIM = {"name": "fim", "tokens": [EOS_ID - 3, EOS_ID - 2, EOS_ID - 1]}
MLM_TOKENS = {"mask": EOS_ID - 3, "cls": EOS_ID - 2, "sep": EOS_ID - 1}
MLM_SEQ_LEN = 512


def time_tokens(serve: Callable[[Workspace], Iterator[int]], tokens: int, workspace: Workspace) -> Sample:
    """`serve` makes a batch, and yields its number of tokens."""
    np.empty(16 << 20, np.uint8)  # see load.time_batches
    counts = serve(workspace)

    def take(wanted: int) -> int:
        done = 0
        while done < wanted:
            done += next(counts)
        return done

    take(tokens // 8)
    with Stopwatch() as watch:
        done = take(tokens)
    return watch.sample(done)


def from_tokenloom(workspace: Workspace, source: dict[str, Any], tensors: str, **keys: Any) -> Iterator[int]:
    import tokenloom as tl

    recipe = workspace.recipe(sources={"corpus": {"files": str(workspace.corpus)} | source}, steps="forever", **keys)
    with tl.Loader(recipe, tensors=tensors) as loader:
        for batch in loader:
            yield int(batch.lengths.sum())


def from_collator(workspace: Workspace) -> Iterator[int]:
    import torch
    from transformers import DataCollatorForLanguageModeling, PreTrainedTokenizerFast

    torch.set_num_threads(1)
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(workspace.gpt2 / "tokenizer.json"))
    named = {f"{role}_token": token for role, token in (MLM_TOKENS | {"pad": EOS_ID}).items()}
    tokenizer.add_special_tokens({role: tokenizer.convert_ids_to_tokens(token) for role, token in named.items()})
    collator = DataCollatorForLanguageModeling(tokenizer)
    tokens = open_tokens(workspace)[: 1 << 23]
    rows = torch.from_numpy(
        tokens[: len(tokens) // MLM_SEQ_LEN * MLM_SEQ_LEN].reshape(-1, MLM_SEQ_LEN).astype(np.int64)
    )
    rows[:, 0] = MLM_TOKENS["cls"]
    rows[:, -1] = MLM_TOKENS["sep"]
    random = np.random.default_rng(0)
    while True:
        chosen = random.integers(len(rows), size=BATCH_SIZE).tolist()
        batch = collator([rows[row] for row in chosen])
        yield batch["input_ids"].numel()


def contestant(name: str, serve: Callable[[Workspace], Iterator[int]], tokens: int, setup: Setup) -> Contestant:
    return Contestant(name, partial(time_tokens, serve, tokens), [setup], work=name)


def build(workspace: Workspace) -> Suite:
    def ours(name: str, source: dict[str, Any], tensors: str, **keys: Any) -> Contestant:
        serve = partial(from_tokenloom, source=source, tensors=tensors, **keys)
        return contestant(f"tokenloom with {name}", serve, TIMED_TOKENS, write_store)

    fim = ours("fim", {"objective": FIM}, "numpy")
    plain = ours("pack alone", {"layout": "pack"}, "numpy")
    mlm = ours("mlm", {"objective": {"name": "mlm", "tokens": MLM_TOKENS}}, "torch", seq_len=MLM_SEQ_LEN)
    collator = contestant("DataCollatorForLanguageModeling", from_collator, TIMED_TOKENS // 64, write_tokens)
    goals = [
        Goal("fim against plain pack", fim.name, TOKEN_RATE, "at least", 0.5, [plain.name]),
        Goal("mlm against transformers' collator", mlm.name, TOKEN_RATE, "at least", 10, [collator.name]),
    ]
    return Suite(contestants=[fim, plain, mlm, collator], metrics=[TOKEN_RATE], goals=goals, one_core=True)
