"""TRL's SFTTrainer on a loader. The recipe, not TRL, renders, masks and packs the chats.

HF_HUB_DISABLE_TELEMETRY=1 python examples/trl_sft.py runs/sft
"""

import sys
from pathlib import Path

import torch
from offline_recipe import recipe
from tiny_llama import tiny_llama
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer

import tokenloom as tl
from tokenloom.adapters import with_loader


def stand_in_tokenizer() -> PreTrainedTokenizerFast:
    """SFTTrainer wants one to save beside the model. With a pretrained model, it finds the model's own."""
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"\0": 0}, "\0")), eos_token="\0")


def train(folder: Path, steps: int = 100) -> dict[str, float]:
    args = SFTConfig(
        str(folder),
        num_train_epochs=1,  # the recipe says how long the run is
        gradient_accumulation_steps=2,
        learning_rate=3e-3,
        save_steps=50,
        report_to="none",
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
    )
    loader = tl.Loader(recipe(folder, steps))
    validation = tl.Loader(recipe(folder, steps), split="validation")
    trainer = with_loader(SFTTrainer)(
        tiny_llama(loader.vocab_size),
        args,
        train_dataset=loader,
        eval_dataset=validation,
        processing_class=stand_in_tokenizer(),
    )
    trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")))
    return trainer.evaluate()


if __name__ == "__main__":
    print(train(Path(sys.argv[1])))
