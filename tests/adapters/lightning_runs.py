"""Runs of Lightning that can be compared with a plain one. As a script, it has Lightning start two ranks."""

import sys
from pathlib import Path

import lightning
import lightning_fit
import torch
from plain_runs import Run, recipe, refusal

import tokenloom as tl
from tokenloom.adapters import DataModule

SETTINGS = {
    "accelerator": "cpu",
    "max_epochs": 1,
    "accumulate_grad_batches": 2,
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class Model(lightning_fit.Model):
    def __init__(self, schedule):
        super().__init__()
        self.run, self.schedule = Run(), schedule

    def configure_optimizers(self):
        optimizer = self.run.watch(self.gpt)
        if not self.schedule:
            return optimizer
        # Asking for the length makes Lightning set up the data before it restores its loops.
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class SaveEachBatch(lightning.Callback):
    def __init__(self, folder):
        self.folder = folder

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        trainer.save_checkpoint(self.folder / f"batch-{batch_idx + 1}.ckpt")

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            trainer.save_checkpoint(self.folder / f"validation-{trainer.global_step}.ckpt")

    def on_train_end(self, trainer, module):
        trainer.save_checkpoint(self.folder / "end.ckpt")


def with_lightning(folder, data, resume=None, schedule=False, callbacks=(), arguments=None, **settings):
    callbacks = [SaveEachBatch(folder), *callbacks]
    trainer = lightning.Trainer(callbacks=callbacks, enable_checkpointing=False, **SETTINGS | settings)
    model = Model(schedule)
    trainer.fit(model, datamodule=DataModule(data, **arguments or {}), ckpt_path=resume)
    loss = trainer.callback_metrics.get("val_loss")
    return model.run.end(model.gpt, None if loss is None else loss.item())


def main(folder):
    data, settings = recipe(folder), {"devices": 2, "strategy": "ddp"}
    early = tl.Loader(data)
    found = {"whole": with_lightning(folder / "whole", data, **settings)}
    found["resumed"] = with_lightning(folder / "again", data, folder / "whole" / "batch-4.ckpt", **settings)
    found["early"] = refusal(iter, early)
    torch.save(found, folder / f"rank-{torch.distributed.get_rank()}.pt")
    torch.distributed.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
