"""Every callback through fit, resume and use on the accelerator, held to the CPU's result."""

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from lightning_tricks.callbacks import EMA, SWAG, AverageHistory
from lightning_tricks.core.hardware import fastest_precision
from tests.callbacks import toys
from tests.callbacks.discovered import NAMES, build
from tests.hardware.same_draws import SameDraws
from tests.helpers import make_trainer

CLOSE = {"rtol": 2e-3, "atol": 2e-3}


def fit(callbacks, accelerator, folder, ckpt_path=None, **options):
    module = toys.Toy(nn.BatchNorm1d)
    trainer = make_trainer(
        accelerator=accelerator,
        devices=1,
        callbacks=callbacks,
        max_epochs=3,
        default_root_dir=folder,
        **options,
    )
    with SameDraws():
        trainer.fit(module, toys.ResumableLoader(), ckpt_path=ckpt_path)
    return module


@pytest.mark.filterwarnings("ignore:.*callbacks used to create the checkpoint")
@pytest.mark.parametrize("name", NAMES)
def test_a_fit_and_a_resumed_one_end_as_on_the_cpu(name, accelerator):
    expected = fit([build(name)], "cpu", "host").eval()
    whole = fit([build(name), toys.every_step()], accelerator, "whole", enable_checkpointing=True)
    resumed = fit([build(name)], accelerator, "resumed", "steps/step=10.ckpt")
    for module in whole, resumed:
        torch.testing.assert_close(module.state_dict(), expected.state_dict(), **CLOSE)
        torch.testing.assert_close(module.eval().net(toys.X), expected.net(toys.X), **CLOSE)


@pytest.mark.parametrize("name", NAMES)
def test_mixed_precision_ends_near_full_precision(name, accelerator):
    precision = fastest_precision(accelerator)
    if precision == "32-true":
        pytest.skip("This device gains nothing from half precision.")
    # From its default scale, a scaler would skip the first steps.
    scaler = torch.amp.GradScaler(init_scale=256) if precision == "16-mixed" else None
    plugin = MixedPrecision(precision, accelerator, scaler)
    mixed = fit([build(name)], accelerator, "mixed", plugins=plugin)
    full = fit([build(name)], accelerator, "full")
    torch.testing.assert_close(mixed.net[3].weight, full.net[3].weight, rtol=0.1, atol=0.05)


@pytest.mark.parametrize("kept_on", [None, "cpu"])
def test_averages_serve_after_the_module_has_left_the_device(kept_on, accelerator):
    def answers(kind, folder):
        swag = SWAG(0, rank=2, device=kept_on)
        ema = EMA(0.5, device=kept_on, buffers="recompute")
        history = AverageHistory()
        module = fit([swag, ema, history], kind, folder)
        with SameDraws():
            members = swag.outputs(toys.X, 2, call=lambda module, x: module.net(x))
        with ema.applied():
            averaged = module.eval().net(toys.X.to(module.device))
        return members, averaged, history.swa(1)

    found = answers(accelerator, "device")
    torch.testing.assert_close(found, answers("cpu", "host"), check_device=False, **CLOSE)
