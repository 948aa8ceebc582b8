"""TRL's DPOTrainer on a loader of pairs.

HF_HUB_DISABLE_TELEMETRY=1 python examples/trl_dpo.py runs/dpo
"""

import sys
from pathlib import Path

import torch
from offline_pairs import pairs_recipe
from tiny_llama import tiny_llama
from trl import DPOConfig, DPOTrainer
from trl_sft import stand_in_tokenizer

import tokenloom as tl
from tokenloom.adapters import with_loader


def train(folder: Path, steps: int = 40) -> dict[str, float]:
    on_cpu = not torch.cuda.is_available()
    args = DPOConfig(str(folder), num_train_epochs=1, learning_rate=3e-3, report_to="none", use_cpu=on_cpu, bf16=False)
    recipe = pairs_recipe(folder, steps)
    trainer = with_loader(DPOTrainer)(
        tiny_llama(256),
        ref_model=tiny_llama(256),  # or peft_config=LoraConfig(), and no second model
        args=args,
        train_dataset=tl.Loader(recipe),
        eval_dataset=tl.Loader(recipe, split="validation"),
        processing_class=stand_in_tokenizer(),
    )
    trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")))
    return trainer.evaluate()


if __name__ == "__main__":
    print(train(Path(sys.argv[1])))
