from collections import UserDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_sequence

from trainvitals.sources.training.batch_shape import batch_size


@dataclass
class Sample:
    name: str
    image: object


@pytest.mark.parametrize(
    ("batch", "size"),
    [
        (torch.ones(5, 3), (5, 15)),
        ([np.ones((5, 2)), 1], (5, 10)),
        ({"id": ["a"] * 5, "scale": torch.tensor(1.0), "x": {"ids": torch.ones(5, 7)}}, (5, 35)),
        (UserDict(ids=torch.ones(5, 7)), (5, 35)),
        (Sample("a", torch.ones(5, 3)), (5, 15)),
        (namedtuple("Pair", "x y")(torch.ones(5), None), (5, 5)),
        (([torch.ones(3, 8, 8), torch.ones(3, 9, 9)], [{}, {}]), (2, None)),
        (([torch.ones(5, 3, 8, 8)] * 2, torch.ones(5)), (5, 960)),
        (["a text", "another"], (2, None)),
        (object(), (None, None)),
        ([], (None, None)),
    ],
)
def test_the_size_of_a_batch(batch, size):
    assert batch_size(batch) == size


def awkward_batches(count):
    images = [torch.zeros(3, 5 + n, 5) for n in range(count)]
    sequences = [torch.zeros(20 + n, 2) for n in range(count)]
    labels = torch.zeros(count)
    return [
        images,
        sequences,
        (images, labels),
        {"image": images, "boxes": [torch.zeros(2, 4)] * count},
        [{"image": image} for image in images],
        [(image, 1) for image in images],
        Sample("a", images),
        (pack_sequence(sequences, enforce_sorted=False), labels),
        (pad_sequence(sequences), labels),
        (torch.zeros(count, 3, 5, 5), torch.zeros(31, 6)),
    ]


@pytest.mark.parametrize("count", [2, 5, 8])
def test_an_awkward_batch_is_counted_right_or_not_at_all(count):
    for number, batch in enumerate(awkward_batches(count)):
        assert batch_size(batch, count)[0] == count, number
        for loaders_size in (None, 64):
            assert batch_size(batch, loaders_size)[0] in (count, None), (number, loaders_size)


def test_a_time_major_tensor_is_not_counted_by_its_length():
    assert [batch_size(torch.zeros(length, 8), 8)[0] for length in (5, 20)] == [None, None]
