"""A Lightning script with the monitor and the logger."""

import os

import lightning as L
import torch
from torch.utils.data import DataLoader, TensorDataset

from trainvitals import VitalsLogger, VitalsMonitor


class Regression(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = torch.nn.Sequential(
            torch.nn.Linear(32, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1)
        )

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        inputs, targets = batch
        loss = torch.nn.functional.mse_loss(self.net(inputs), targets)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


if __name__ == "__main__":
    inputs = torch.randn(8192, 32)
    loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=64)
    trainer = L.Trainer(
        max_epochs=3,
        num_nodes=int(os.environ.get("SLURM_JOB_NUM_NODES", 1)),
        callbacks=[VitalsMonitor()],
        logger=VitalsLogger("logs"),
    )
    trainer.fit(Regression(), loader)
