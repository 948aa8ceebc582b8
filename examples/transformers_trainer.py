"""transformers' Trainer on a loader. Run it again with the same folder, and it goes on from its last checkpoint.

python examples/transformers_trainer.py runs/trainer
"""

import sys
from pathlib import Path

import torch
from offline_recipe import recipe
from tiny_llama import tiny_llama
from transformers import Trainer, TrainingArguments

import tokenloom as tl
from tokenloom.adapters import with_loader


def train(folder: Path, steps: int = 100) -> dict[str, float]:
    args = TrainingArguments(
        str(folder),
        num_train_epochs=1,  # the recipe says how long the run is
        gradient_accumulation_steps=2,
        learning_rate=3e-3,
        logging_steps=10,
        save_steps=50,
        report_to="none",
        use_cpu=not torch.cuda.is_available(),
    )
    loader = tl.Loader(recipe(folder, steps))
    validation = tl.Loader(recipe(folder, steps), split="validation")
    model = tiny_llama(loader.vocab_size)
    trainer = with_loader(Trainer)(model, args, train_dataset=loader, eval_dataset=validation)
    trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")))
    return trainer.evaluate()


if __name__ == "__main__":
    print(train(Path(sys.argv[1])))
