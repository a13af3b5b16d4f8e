"""A LightningModule that calls its two parts itself, and validates at a larger batch."""

import lightning
import torch
from torch import nn


def part():
    return nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(6)))


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = part(), part()

    def training_step(self, rows, _):
        loss = nn.functional.mse_loss(self.decoder(self.encoder(rows)), rows)
        self.log("loss", loss)
        return loss

    def validation_step(self, rows, _):
        self.decoder(self.encoder(rows))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


rows = torch.randn(4096, 64)
batches = torch.utils.data.DataLoader([rows] * 1000, None)
larger = torch.utils.data.DataLoader([rows.repeat(2, 1)] * 1000, None)
quiet = {"enable_progress_bar": False, "enable_model_summary": False}
task = Task()
lightning.Trainer(max_epochs=9, num_sanity_val_steps=0, **quiet).fit(task, batches, larger)
