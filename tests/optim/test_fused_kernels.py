"""Fused kernels that nobody asked for must take whatever the plain ones take."""

from functools import partial

import pytest
import torch
from torch import nn

from lightning_tricks.callbacks import FineTuning
from lightning_tricks.networks import MLP
from lightning_tricks.optim.groups import use_fused_kernels
from lightning_tricks.tasks import Classifier
from tests.devices import steps
from tests.helpers import make_trainer


@pytest.mark.parametrize(
    "optimizer",
    [
        partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
        partial(torch.optim.SGD, lr=0.1, momentum=0.9, dampening=0.5),
        torch.optim.AdamW,
    ],
)
def test_layers_that_thaw_train_as_with_the_plain_kernels(optimizer):
    states = []
    for make in optimizer, partial(optimizer, foreach=False):
        torch.manual_seed(0)
        module = Classifier(MLP((1, 8, 8), 3, [4]), make)
        trainer = make_trainer(max_epochs=2, callbacks=[FineTuning(1)])
        trainer.fit(module, steps.loader("Classifier"))
        states.append(module.state_dict())
    torch.testing.assert_close(*states)


def test_sgd_still_takes_sparse_gradients():
    table = nn.Embedding.from_pretrained(torch.ones(3, 2), freeze=False, sparse=True)
    optimizer = torch.optim.SGD(table.parameters(), 0.5)
    use_fused_kernels(optimizer)
    table(torch.tensor([1])).sum().backward()
    optimizer.step()
    assert table.weight[:, 0].tolist() == [1, 0.5, 1]
