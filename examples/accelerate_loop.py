"""A loop under Accelerate. Run it again with the same folder, and it goes on from its last checkpoint.

python examples/accelerate_loop.py runs/accelerate
"""

import contextlib
import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from offline_recipe import recipe
from tiny_llama import tiny_llama

import tokenloom as tl

MICRO_BATCHES = 2


def train(folder: Path, steps: int = 100, every: int = 50) -> float:
    """Returns the validation loss per target."""
    # No accumulation here: it would divide losses that add up rightly as they are.
    accelerator = Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=1)
    model = tiny_llama(vocab_size=256).to(accelerator.device)
    loader = tl.Loader(recipe(folder, steps), model=model)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=3e-3))
    accelerator.register_for_checkpointing(loader)
    if (folder / "checkpoint").exists():
        accelerator.load_state(str(folder / "checkpoint"))

    for batch in loader:
        for number, micro in enumerate(batch.split(MICRO_BATCHES), 1):
            # DeepSpeed steps the optimizer inside backward whenever this is true.
            accelerator.sync_gradients = number == MICRO_BATCHES
            with contextlib.nullcontext() if accelerator.sync_gradients else accelerator.no_sync(model):
                accelerator.backward(model(**micro).loss)
        optimizer.step()
        optimizer.zero_grad()
        if loader.step % every == 0:
            accelerator.save_state(str(folder / "checkpoint"))

    model.eval()
    summed, targets = torch.zeros((), device=accelerator.device), 0
    with torch.no_grad():
        for batch in tl.Loader(recipe(folder, steps), model=model, split="validation"):
            summed += model(**batch).loss * batch["num_items_in_batch"]
            targets += batch.num_targets
    return accelerator.reduce(summed, "sum").item() / targets


if __name__ == "__main__":
    print(f"validation loss {train(Path(sys.argv[1])):.4f}")
