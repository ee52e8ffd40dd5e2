"""Users' code whose annotations name what is imported only for a type checker."""

from pathlib import Path

import pytest
import torch

from lightning_tricks.optim.outputs import call_on_batch
from lightning_tricks.storage.signatures import arguments_of

SOURCE = """
from pathlib import Path
from typing import TYPE_CHECKING

from torch import nn

if TYPE_CHECKING:
    from torch import Tensor


class Doubling(nn.Module):
    def __init__(self, folder: Path | None = None, start: Tensor | None = None):
        super().__init__()

    def forward(self, pixels: Tensor) -> Tensor:
        return 2 * pixels
"""


@pytest.fixture
def doubling():
    names = {"__name__": "theirs"}
    exec(SOURCE, names)
    return names["Doubling"]


def test_a_network_gets_its_part_of_a_batch(doubling):
    batch = {"pixels": torch.ones(2), "labels": torch.zeros(2)}
    assert call_on_batch(doubling(), batch).tolist() == [2, 2]


def test_the_other_arguments_keep_their_types(doubling):
    arguments = arguments_of(doubling)
    assert list(arguments) == ["folder", "start"]
    assert arguments["folder"].annotation == Path | None
