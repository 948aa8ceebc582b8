"""Lightning on a recipe. Run it again with the same folder, and it goes on from its last checkpoint.

python examples/lightning_fit.py runs/lightning
"""

import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from offline_recipe import SEQ_LEN, recipe
from tiny_gpt import TinyGPT, summed_loss

import tokenloom as tl
from tokenloom.adapters import DataModule


class Model(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.gpt = TinyGPT(256, SEQ_LEN)

    def loss(self, batch: tl.Batch) -> torch.Tensor:
        summed = summed_loss(self.gpt(**batch.inputs), batch["targets"], batch.get("loss_weights"))
        return summed / batch["num_items_in_batch"]

    def training_step(self, batch: tl.Batch) -> torch.Tensor:
        return self.loss(batch)

    def validation_step(self, batch: tl.Batch) -> None:
        self.log("val_loss", self.loss(batch), batch_size=1, sync_dist=True, prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


def train(folder: Path, steps: int = 100, every: int = 50) -> None:
    trainer = lightning.Trainer(
        max_epochs=1,  # the recipe says how long the run is
        accumulate_grad_batches=2,
        val_check_interval=2 * every,
        callbacks=[ModelCheckpoint(folder, "last", every_n_train_steps=every, enable_version_counter=False)],
        logger=False,
    )
    last = folder / "last.ckpt"
    trainer.fit(Model(), datamodule=DataModule(recipe(folder, steps)), ckpt_path=last if last.exists() else None)


if __name__ == "__main__":
    train(Path(sys.argv[1]))
