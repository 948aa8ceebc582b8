"""A sequence classifier in transformers' Trainer, on a loader of choices. It tells words from numbers.

python examples/transformers_classifier.py runs/classifier
"""

import builtins
import sys
from pathlib import Path

import torch
from tiny_llama import tiny_classifier
from transformers import Trainer, TrainingArguments

import tokenloom as tl
from tokenloom.adapters import with_loader


def train(folder: Path, steps: int = 40) -> dict[str, float]:
    records = [{"text": name, "label": "word"} for name in dir(builtins)]
    records += [{"text": str(number**3), "label": "number"} for number in range(150)]
    source = {"records": records, "kind": "choices", "holdout": 0.2}  # or "files": "train.csv"
    recipe = {"tokenizer": "bytes", "batch_size": 16, "steps": steps, "cache_dir": folder / "cache"}
    recipe["sources"] = {"texts": source}
    loader = tl.Loader(recipe)
    cpu = not torch.cuda.is_available()
    trainer = with_loader(Trainer)(
        tiny_classifier(256, num_labels=len(loader.labels["texts"])),
        TrainingArguments(str(folder), num_train_epochs=1, learning_rate=3e-3, report_to="none", use_cpu=cpu),
        train_dataset=loader,
        eval_dataset=tl.Loader(recipe, split="validation"),
        compute_metrics=lambda found: {"accuracy": (found.predictions.argmax(1) == found.label_ids).mean()},
    )
    trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")))
    return trainer.evaluate()


if __name__ == "__main__":
    print(train(Path(sys.argv[1])))
