"""The demo's network and data. Nothing sleeps: the loader is slow because it does real work."""

import gzip
from importlib import resources
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

from trainvitals import VitalsMonitor

_SIDE = 28
_FINER = 4  # distorted at this many times the size, for smooth strokes
_HELD_OUT = 256
_BATCH_SIZE = 32
_EPOCHS = 4

Sample = tuple[torch.Tensor, torch.Tensor]


def distort(image: torch.Tensor) -> torch.Tensor:
    """Tilts and bends an image at random."""
    pose = torch.eye(2, 3)[None] + 0.08 * torch.randn(1, 2, 3)
    grid = functional.affine_grid(pose, list(image.shape), align_corners=False)
    wobble = functional.interpolate(torch.randn(1, 2, 4, 4), _FINER * _SIDE, mode="bilinear")
    grid += 0.05 * wobble.permute(0, 2, 3, 1)
    return functional.grid_sample(image, grid, mode="bicubic", align_corners=False)


class Digits(Dataset[Sample]):
    """Handwritten digits, enlarged and, for training, distorted one at a time."""

    def __init__(self, *, train: bool) -> None:
        packed = (resources.files("trainvitals.cli") / "data" / "digits.csv.gz").read_bytes()
        table = np.loadtxt(gzip.decompress(packed).splitlines(), delimiter=",", dtype=np.float32)
        rows = torch.from_numpy(table[_HELD_OUT:] if train else table[:_HELD_OUT])
        self._images = rows[:, :-1].reshape(-1, 1, 1, 8, 8) / 16
        self._digits = rows[:, -1].long()
        self._distort = train

    def __len__(self) -> int:
        return len(self._digits)

    def __getitem__(self, index: int) -> Sample:
        image = functional.interpolate(self._images[index], size=_FINER * _SIDE, mode="bilinear")
        if self._distort:
            image = distort(image)
        return functional.avg_pool2d(image, _FINER)[0], self._digits[index]


class DigitReader(L.LightningModule):
    """A small convolutional network."""

    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for before, after in ((1, 24), (24, 64), (64, 96)):
            layers += [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after)]
            layers += [nn.ReLU(), nn.MaxPool2d(2)]
        self.net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(96 * 3 * 3, 10))

    def training_step(self, batch: Sample) -> torch.Tensor:
        loss = functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: Sample) -> None:
        self.log("accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def train(folder: Path, workers: int) -> None:
    torch.set_num_threads(1)  # as on a GPU, where compute leaves the other cores to the loader
    torch.manual_seed(0)
    training = DataLoader(
        Digits(train=True),
        _BATCH_SIZE,
        shuffle=True,
        drop_last=True,
        num_workers=workers,
        persistent_workers=workers > 0,
    )
    config = {"run": {"summary": False}}  # the demo prints the whole report instead
    L.Trainer(
        max_epochs=_EPOCHS,
        devices=1,
        logger=False,
        callbacks=[VitalsMonitor(config, dir=folder)],
        enable_checkpointing=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        log_every_n_steps=5,
    ).fit(DigitReader(), training, DataLoader(Digits(train=False), 4 * _BATCH_SIZE))
