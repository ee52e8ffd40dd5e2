"""Averages stay right when something other than the Trainer's optimizer decides what moves."""

import copy
import itertools

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.nn.utils import prune

from lightning_tricks.callbacks import EMA, SWA, SWAG, AverageHistory
from tests.callbacks import toys
from tests.callbacks.scenarios import assert_statistics_fit
from tests.callbacks.subjects import assert_same, epoch_ends, exponential, mean
from tests.callbacks.toys import ManualToy, Toy, X, Y, fit, weights


def assert_all_averages_are_right(make_module, **options):
    """Compare with a run without averagers, also after a resume."""
    plain = fit([], make_module(), **options).recorder
    path = [state for _, state in plain.batches]
    for resume in None, "epochs/epoch=0.ckpt", "epochs/epoch=2.ckpt":
        swag, history = SWAG(0), AverageHistory()
        callbacks = [
            swag,
            history,
            EMA(0.8, warmup=False),
            *([] if resume else [toys.every_epoch()]),
        ]
        run = fit(callbacks, make_module(), val=True, ckpt_path=resume, **options)
        assert_same(run.recorder.batches[-1][1], path[-1], 0)
        assert_same(weights(run.module), exponential(path, itertools.repeat(0.8)))
        assert_same(path[-1] | history.swa(0), mean(path))
        with swag.applied():
            assert_same(weights(run.module), mean(list(epoch_ends(plain).values())))
        assert swag.sample().keys() == history.swa(0).keys()
    return run


class Thawing(Toy):
    def __init__(self):
        super().__init__(nn.BatchNorm1d)
        self.net[:2].requires_grad_(False)

    def training_step(self, batch, batch_idx):
        self.net[0].requires_grad_(self.global_step >= 6)
        return self.loss(batch)


def test_frozen_weights_are_not_kept_and_those_that_thaw_are():
    assert_all_averages_are_right(Thawing)
    for epoch, layers in (0, "3"), (3, "03"):
        state = torch.load(f"epochs/epoch={epoch}.ckpt")["callbacks"][
            "EMA(decay=0.8, warmup=False)"
        ]
        for key in "average", "raw":
            assert {name[4] for name in state[key] if "running" not in name} == set(layers)


class Taught(Toy):
    def __init__(self, update, first_step):
        super().__init__(nn.BatchNorm1d)
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)
        self.update, self.first_step = update, first_step

    def training_step(self, batch, batch_idx):
        if self.global_step >= self.first_step:
            for own, other in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
                self.update(own, other.detach())
        return self.loss(batch) + (self.net(batch[0]) - self.teacher(batch[0])).square().mean()


@pytest.mark.parametrize(
    ("update", "first_step"),
    [
        (lambda own, other: own.data.mul_(0.9).add_(other, alpha=0.1), 0),
        (lambda own, other: setattr(own, "data", 0.9 * own.data + 0.1 * other), 6),
        (lambda own, other: torch._foreach_lerp_([own], [other], 0.1), 6),
    ],
)
def test_a_teacher_is_averaged_and_the_replay_does_not_move_it(update, first_step):
    assert_all_averages_are_right(lambda: Taught(update, first_step))


def test_a_frozen_weight_that_moves_unforeseen_is_reported():
    class Nudged(Thawing):
        def on_train_epoch_end(self):
            self.net[1].bias.data += 1

    with pytest.warns(UserWarning, match="net.1.bias was frozen but has changed"):
        fit([EMA()], Nudged())


class SAM(torch.optim.Optimizer):
    def __init__(self, parameters):
        self.base = toys.SGD(parameters)
        super().__init__(self.base.param_groups, {})

    def state_dict(self):
        return self.base.state_dict()

    def load_state_dict(self, state):
        self.base.load_state_dict(state)


class Sharp(ManualToy):
    def training_step(self, batch, batch_idx):
        self.net[1].momentum = 0.1
        slopes = torch.autograd.grad(self.loss(batch), list(self.parameters()))
        for parameter, slope in zip(self.parameters(), slopes, strict=True):
            parameter.data += 0.05 * slope
        self.net[1].momentum = 0
        self.zero_grad()
        self.loss(batch).backward()
        for parameter, slope in zip(self.parameters(), slopes, strict=True):
            parameter.data -= 0.05 * slope
        self.optimizers().base.step()


def test_steps_of_a_wrapped_optimizer_count_and_are_not_replayed():
    def make():
        return Sharp(norm=nn.BatchNorm1d, optimizer=SAM)

    path = [state for _, state in fit([], make()).recorder.batches]
    run = fit([SWA(0, every=1)], make(), val=True)
    assert_same(weights(run.module), mean(path))
    assert_statistics_fit(run.module.state_dict())


@pytest.mark.parametrize("permanent", [False, True])
def test_weights_that_are_pruned_on_the_way_stay_averaged_and_sparse(permanent):
    class Pruner(pl.Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 2:
                prune.l1_unstructured(module.net[0], "weight", 0.5)
                self.mask = module.net[0].weight_mask

        def on_train_end(self, trainer, module):
            if permanent:
                prune.remove(module.net[0], "weight")

    pruner, history = Pruner(), AverageHistory()
    run = fit([pruner, history, SWAG(0, every=1), toys.every_epoch()], val=True)
    path = [w.get("net.0.weight_orig", w.get("net.0.weight")) for _, w in run.recorder.batches]
    average = torch.stack(path).mean(0)
    expected = (
        {"net.0.weight": average * pruner.mask} if permanent else {"net.0.weight_orig": average}
    )
    assert_same(weights(run.module), expected)
    assert_same(history.swa(0), expected)
    assert_same(torch.load("epochs/epoch=3.ckpt")["state_dict"], {"net.0.weight_orig": average})


class ScheduleFree(torch.optim.SGD):
    train = eval = list


@pytest.mark.parametrize(
    ("optimizer", "others", "message"),
    [
        (ScheduleFree, [], "schedule-free"),
        (toys.SGD, [pl.callbacks.ModelPruning("l1_unstructured")], "ModelPruning"),
    ],
)
def test_what_cannot_be_followed_is_refused_before_the_first_step(optimizer, others, message):
    module = Toy(optimizer=optimizer)
    with pytest.raises(ValueError, match=message):
        fit([EMA(), *others], module)
    assert module.trainer.global_step == 0


def test_a_short_loader_is_not_repeated_in_max_size_mode():
    class TwoSources(Toy):
        def loss(self, batch):
            return sum(Toy.loss(self, part) for part in batch if part is not None)

    rare = toys.loader(list(zip(X[:8] + 5, Y[:8], strict=True)))
    data = CombinedLoader([toys.loader(), rare], "max_size")
    net = fit([SWA(1)], TwoSources(nn.BatchNorm1d), data).module.net
    torch.testing.assert_close(net[1].running_mean, net[0](torch.cat([X, X[:8] + 5])).mean(0))
