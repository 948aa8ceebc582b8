"""How long a small GPT waits for its data: packed rows of the corpus, sent to the device by the loader.

With CUDA the model has 6 layers of width 384 and trains in bf16 on 32 x 1024 tokens. Without, it runs on the CPU with 2
layers of width 64, on 4 x 256. The wait is the time that the loop spends asking for the next batch, after a step has
finished. The other contestant has all its batches on the device before it starts.
"""

import time
from functools import partial
from itertools import islice

from benchmarks.stopwatch import Sample, Stopwatch
from benchmarks.suite import SECONDS, Contestant, Suite, counted
from benchmarks.suites.load import write_store
from benchmarks.workspace import Workspace

WARM_UP = 3
WAIT = counted("µs waiting a step", "wait", min, digits=0)
SHARE = counted("% of the time", "share", min, digits=3)


def train(workspace: Workspace, preloaded: bool) -> Sample:
    import torch

    import tokenloom as tl
    from examples.tiny_gpt import TinyGPT, summed_loss

    has_gpu = torch.cuda.is_available()
    device = "cuda" if has_gpu else "cpu"
    rows, seq_len, width, layers, steps = (32, 1024, 384, 6, 200) if has_gpu else (4, 256, 64, 2, 20)
    sources = {"corpus": {"files": str(workspace.corpus), "layout": "pack"}}
    recipe = workspace.recipe(sources=sources, seq_len=seq_len, batch_size=rows, steps=WARM_UP + steps)
    loader = tl.Loader(recipe, device=device)
    model = TinyGPT(loader.vocab_size, seq_len, width, width // 64, layers).to(device)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(batch: tl.Batch) -> None:
        with torch.autocast(device, torch.bfloat16, enabled=has_gpu):
            logits = model(batch["input_ids"], batch["position_ids"], batch["segment_ids"])
            loss = summed_loss(logits, batch["targets"]) / batch.num_targets
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # waits for the device, as a loop that logs its loss does

    batches = iter(list(loader) if preloaded else loader)
    for batch in islice(batches, WARM_UP):
        step(batch)
    waited = 0.0
    began = time.perf_counter()
    with Stopwatch() as watch:
        for _ in range(steps):
            asked = time.perf_counter()
            batch = next(batches)
            waited += time.perf_counter() - asked
            step(batch)
    share = 100 * waited / (time.perf_counter() - began)
    return watch.sample(steps * rows * seq_len, wait=waited / steps * 1e6, share=share)


def build(workspace: Workspace) -> Suite:
    names = {"tokenloom": False, "batches already on the device": True}
    return Suite(
        contestants=[Contestant(name, partial(train, preloaded=flag), [write_store]) for name, flag in names.items()],
        metrics=[SECONDS, WAIT, SHARE],
        goals=[],
    )
