import itertools
import warnings

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

from lightning_tricks.callbacks import EMA, SWA, SWAG, Plateau
from lightning_tricks.callbacks.averaging.base import WeightAverage
from lightning_tricks.callbacks.averaging.stored import StoredAverage
from tests.callbacks import toys
from tests.callbacks.scenarios import assert_statistics_fit
from tests.callbacks.subjects import assert_same, epoch_ends, exponential, mean
from tests.callbacks.toys import Toy, fit, weights


def path(run):
    return [state for _, state in run.recorder.batches]


@pytest.mark.parametrize(
    ("make", "options", "samples"),
    [
        (lambda: SWA(0.5), {"max_epochs": 1}, slice(2, None)),
        (lambda: SWAG(3), {}, slice(12, None)),
        (lambda: SWA(1, every=3), {}, slice(4, None, 3)),
        (lambda: SWA(0.5), {"max_steps": 4, "data": toys.loader(toys.Unsized())}, slice(2, None)),
        (lambda: SWA(0), {"max_steps": 12, "data": toys.loader(toys.Unsized())}, slice(3, None, 4)),
    ],
)
def test_swa_samples_steps_when_asked_or_when_epochs_are_too_few(make, options, samples):
    run = fit([make()], **options)
    assert_same(weights(run.module), mean(path(run)[samples]))


@pytest.mark.parametrize("start", ["plateau", Plateau("peak", "max", 1)])
def test_a_start_follows_a_plateau_also_across_a_resume(start):
    def train(*savers, **options):
        stopper = pl.callbacks.EarlyStopping("peak", patience=4, mode="max")
        return fit([SWA(start), stopper, *savers], val=True, max_epochs=-1, **options)

    run = train(toys.every_epoch())
    expected = mean([epoch_ends(run.recorder)[epoch] for epoch in (4, 5, 6)])
    assert_same(weights(run.module), expected)
    for epoch in 2, 3:
        assert_same(weights(train(ckpt_path=f"epochs/epoch={epoch}.ckpt").module), expected)


def test_a_fraction_is_one_of_the_time_limit():
    class SecondPerStep(pl.callbacks.Timer):
        def setup(self, trainer, module, stage):
            self.trainer = trainer

        def time_elapsed(self, stage="train"):
            return self.trainer.global_step

    run = fit([SecondPerStep({"seconds": 20}), EMA(0.5, False, start=0.5)], max_epochs=-1)
    assert_same(weights(run.module), exponential(path(run)[10:], itertools.repeat(0.5)))


@pytest.mark.parametrize(
    ("callbacks", "options", "message"),
    [
        ([SWA(4)], {}, "last epoch is number 3"),
        ([SWA(2)], {"max_steps": 8}, "last epoch is number 1"),
        ([SWA(), pl.callbacks.EarlyStopping("val_loss")], {}, "start='plateau'"),
        ([SWA("plateau"), pl.callbacks.EarlyStopping("val_loss", patience=1)], {}, "patience"),
        ([EMA(0.99)], {}, "warm-up never ends"),
        ([EMA(0.99, warmup=False)], {}, "weights of its first step"),
    ],
)
def test_a_trick_that_will_do_nothing_says_so_before_the_first_step(callbacks, options, message):
    module = Toy()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", f".*{message}")
        with pytest.raises(UserWarning, match=message):
            fit(callbacks, module, val=True, **options)
    assert module.trainer.global_step == 0


@pytest.mark.parametrize(
    ("stoppers", "options"),
    [
        ([], {}),
        ([], {"max_steps": 12}),
        ([pl.callbacks.EarlyStopping("peak", 0, 1, mode="max")], {}),
    ],
)
def test_the_last_checkpoint_holds_recorded_averages_ready_for_use(stoppers, options):
    callbacks = [SWA(1), EMA(), toys.every_epoch(), *stoppers]
    run = fit(callbacks, Toy(nn.BatchNorm1d), val=True, max_epochs=5, **options)
    checkpoint = torch.load(run.trainer.checkpoint_callback.best_model_path)
    stored, module = StoredAverage(checkpoint["callbacks"]["SWA(start=1)"]), Toy(nn.BatchNorm1d)
    assert not stored.needs_training_data(module)
    stored.load(module)
    assert_statistics_fit(module.state_dict())
    assert_same(checkpoint["state_dict"], weights(run.module))


def test_an_averager_needs_only_on_step():
    class Polynomial(WeightAverage):
        def on_step(self, trainer, batch_idx):
            self.add(4 / (self.count + 4))

    run = fit([Polynomial(), toys.every_epoch()])
    expected = exponential(path(run), (n / (n + 4) for n in itertools.count(1)))
    assert_same(weights(run.module), expected)
    assert_same(weights(fit([Polynomial()], ckpt_path="epochs/epoch=1.ckpt").module), expected)


def test_a_second_fit_goes_on_with_every_average():
    swa = SWA(0)
    run = fit([EMA(serve=True), swa], max_epochs=2)
    run.trainer.fit_loop.max_epochs = 4
    run.trainer.fit(run.module, toys.loader())
    assert swa.count == 4
