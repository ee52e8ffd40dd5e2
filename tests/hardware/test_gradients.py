"""Every task's gradients on the accelerator, held to the CPU's."""

import pytest
import torch
from lightning.pytorch import Callback

from lightning_tricks import tasks
from lightning_tricks.cli.runner import ConfigRunner
from tests.cli.recipes import RECIPES, TECHNIQUES, flags
from tests.hardware.same_draws import SameDraws
from tests.helpers import make_trainer

# Sums in another order can tip a ReLU or a maximum. A broken pooling kernel was off by 40%.
TOLERANCE = 0.02


class Gradients(Callback):
    def __init__(self):
        self.found = {}

    def on_before_optimizer_step(self, trainer, module, optimizer):
        stepped = {p for group in optimizer.param_groups for p in group["params"]}
        for name, parameter in module.named_parameters():
            if parameter in stepped and parameter.grad is not None:
                self.found.setdefault(name, parameter.grad.to("cpu", copy=True))


def build(name):
    runner = ConfigRunner(flags(name, "--data.num_workers 0"))
    return runner.build(runner.resolve())


def first_gradients(name, accelerator):
    built = build(name)
    torch.manual_seed(0)
    for parameter in built.model.parameters():
        # A gain that starts at zero would hide its whole branch.
        if not parameter.any():
            parameter.data.copy_(0.1 * torch.randn(parameter.shape))
    built.model.configure_callbacks = list
    gradients = Gradients()
    options = {"max_epochs": 1, "limit_train_batches": 1, "limit_val_batches": 0}
    trainer = make_trainer(accelerator=accelerator, devices=1, callbacks=gradients, **options)
    with SameDraws():
        trainer.fit(built.model, built.data)
    return gradients.found


@pytest.mark.usefixtures("full_precision")
@pytest.mark.parametrize("name", RECIPES | TECHNIQUES)
def test_the_first_gradients_are_the_cpus(name, accelerator):
    expected = first_gradients(name, "cpu")
    found = first_gradients(name, accelerator)
    assert found.keys() == expected.keys()
    largest = max(gradient.norm() for gradient in expected.values())
    assert largest > 0
    # A bias before BatchNorm has no gradient but rounding.
    errors = {
        key: float((found[key] - gradient).norm() / (gradient.norm() + 1e-3 * largest))
        for key, gradient in expected.items()
    }
    assert {key: error for key, error in errors.items() if not error <= TOLERANCE} == {}


def test_the_recipes_leave_out_no_task():
    models = [ConfigRunner(flags(name)).resolve()["model"] for name in RECIPES | TECHNIQUES]
    assert {model["class_path"].rpartition(".")[2] for model in models} == set(tasks.__all__)
