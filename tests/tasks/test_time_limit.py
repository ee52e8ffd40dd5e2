import itertools
import json
import math
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_tricks import load
from lightning_tricks.callbacks import FastGeometricEnsemble, ScaledRate, SnapshotEnsemble
from lightning_tricks.optim import WarmupDecay
from lightning_tricks.tasks import Classifier
from tests.helpers import make_trainer
from tests.inference.conftest import TINY, fit

LINEAR = partial(WarmupDecay, warmup=0.1, decay="linear")
LIMITS = [{"max_epochs": -1}, {"max_epochs": 1000}, {"max_steps": 100}]


class Watch(pl.callbacks.Timer):
    """A timer on which the steps take the given seconds, and which notes their rates."""

    def __init__(self, limit, seconds=None):
        super().__init__({"seconds": limit})
        self.seconds = seconds or itertools.repeat(1)
        self.elapsed = 0
        self.rates = []

    def on_train_start(self, trainer, module):
        trainer.optimizers[0].register_step_post_hook(self.note)

    def note(self, optimizer, *_):
        self.rates.append(optimizer.param_groups[0]["lr"])
        self.elapsed += next(self.seconds)

    def time_elapsed(self, stage="train"):
        return self.elapsed


def rates_of(watch, *callbacks, scheduler=None, **limits):
    model = Classifier(nn.Linear(4, 2), partial(torch.optim.SGD, lr=0.1), scheduler)
    data = DataLoader(TensorDataset(torch.randn(12, 4), torch.arange(12) % 2), 4)
    make_trainer(callbacks=[watch, *callbacks], **limits).fit(model, data)
    return watch.rates


@pytest.mark.parametrize("limits", LIMITS)
def test_a_schedule_under_a_time_limit_is_that_of_a_run_of_as_many_steps(limits):
    timed = rates_of(Watch(40), scheduler=LINEAR, **limits)
    counted = rates_of(Watch(10**6), scheduler=LINEAR, max_steps=40)
    assert timed[0] <= counted[0]
    assert timed[1:] == pytest.approx(counted[1:])
    assert counted[-1] == pytest.approx(0.1 / 36)


def test_a_schedule_ends_at_zero_when_the_steps_slow_down():
    seconds = itertools.chain([1] * 50, itertools.repeat(5))
    rates = rates_of(Watch(100, seconds), scheduler=LINEAR, max_steps=90)
    assert len(rates) == 60
    assert rates[-1] == pytest.approx(0.1 * 0.05 / 0.9, rel=0.1)


def test_a_generous_limit_changes_nothing_even_after_a_slow_first_step():
    seconds = itertools.chain([60], itertools.repeat(1))
    limited = rates_of(Watch(12 * 3600, seconds), scheduler=LINEAR, max_steps=30)
    assert limited == rates_of(Watch(10**6), scheduler=LINEAR, max_steps=30)


@pytest.mark.parametrize("limits", LIMITS)
def test_a_cosine_from_outside_follows_the_time(limits):
    rates = rates_of(Watch(20), ScaledRate(decay="cosine"), **limits)
    assert rates == pytest.approx([0.05 * (1 + math.cos(math.pi * n / 20)) for n in range(20)])


@pytest.mark.parametrize("limits", LIMITS)
@pytest.mark.parametrize(
    "make", [partial(SnapshotEnsemble, 4), partial(FastGeometricEnsemble, 0.5, 4)]
)
def test_an_ensemble_fits_its_cycles_into_the_time(make, limits):
    ensemble = make()
    timed = rates_of(Watch(40), ensemble, **limits)
    assert len(ensemble.members) == 4
    assert timed == pytest.approx(rates_of(Watch(10**6), make(), max_steps=40))


@pytest.mark.parametrize("seed", range(3))
def test_uneven_steps_neither_lose_nor_repeat_a_snapshot(seed):
    seconds = (0.2 + 2 * torch.rand(200, generator=torch.Generator().manual_seed(seed))).tolist()
    ensemble = SnapshotEnsemble(4)
    rates_of(Watch(60, iter(seconds)), ensemble, max_epochs=-1)
    assert len(ensemble.members) == 4


def test_the_step_at_which_time_ends_a_command_is_validated():
    limits = "--trainer.max_time 00:00:00:01 --trainer.max_epochs -1"
    folder = fit(f"{TINY} {limits} --trainer.check_val_every_n_epoch 1000")
    assert "val/accuracy" in json.loads((folder / "summary.json").read_bytes())
    assert load(folder).temperature != 1
