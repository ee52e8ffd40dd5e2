"""Every callback on the imitated device: through a fit, a resume and use afterwards."""

import pytest
import torch
from lightning.pytorch.plugins import TorchSyncBatchNorm
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn

from lightning_tricks.callbacks import EMA, SWA, SWAG, AverageHistory
from tests.callbacks import toys
from tests.callbacks.discovered import NAMES, build, results
from tests.callbacks.scenarios import assert_statistics_fit
from tests.devices import steps
from tests.devices.imitation import imitated_cuda
from tests.helpers import make_trainer


class Toy(toys.Toy):
    """Unlike its parent, it notes no weights in float64."""

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), batch_size=8)

    def on_validation_epoch_end(self):
        pass


def fit(callbacks, accelerator, ckpt_path=None, **options):
    module = Toy(nn.BatchNorm1d)
    options["enable_checkpointing"] = any("Checkpoint" in type(c).__name__ for c in callbacks)
    trainer = make_trainer(accelerator=accelerator, callbacks=callbacks, max_epochs=3, **options)
    trainer.fit(module, toys.ResumableLoader(), toys.loader(), ckpt_path=ckpt_path)
    return toys.Run(module, trainer, None)


def weights_after(name, accelerator, *savers, **options):
    callback = build(name)
    run = fit([callback, *savers], accelerator, **options)
    run.trainer.validate(run.module, toys.loader(), verbose=False)
    return results(run, callback)["module"]


@pytest.mark.filterwarnings("ignore:.*callbacks used to create the checkpoint")
@pytest.mark.parametrize("name", NAMES)
def test_a_fit_and_a_resumed_one_end_as_on_the_cpu(name):
    expected = weights_after(name, "cpu", default_root_dir="cpu")
    with imitated_cuda():
        whole = weights_after(name, "cuda", toys.every_step(), default_root_dir="whole")
        resumed = weights_after(name, "cuda", ckpt_path="steps/step=10.ckpt")
    torch.testing.assert_close(whole, expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(resumed, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kept_on", [None, "cpu"])
def test_averages_can_be_used_after_the_module_has_left_the_device(kept_on):
    def use(accelerator):
        swag = SWAG(0, rank=2, device=kept_on, serve=True)
        ema = EMA(0.5, device=kept_on, buffers="recompute")
        history = AverageHistory()
        module = fit([swag, ema, history], accelerator, default_root_dir=accelerator).module
        found = [swag.outputs(toys.X, 2, call=lambda module, x: module.net(x)), history.swa(1)]
        for weights in ema.applied(), swag.sampled(torch.Generator().manual_seed(0)):
            with weights:
                found.append(module.eval().net(toys.X))
        return found

    expected = use("cpu")
    with imitated_cuda():
        torch.testing.assert_close(use("cuda"), expected, rtol=1e-4, atol=1e-4)


def test_swag_predicts_on_the_device_with_class_weights():
    module = steps.build("AdaNetClassifier", class_weights=[1.0, 2.0, 3.0])
    data = steps.loader("AdaNetClassifier")
    swag = SWAG(0, rank=2, every=1, bn_batches=1)
    with imitated_cuda() as device:
        trainer = make_trainer(accelerator="cuda", max_epochs=1, callbacks=[swag])
        trainer.fit(module, data)
        trainer.save_checkpoint("swag.ckpt")
        device.operations.clear()
        probabilities = swag.predict(next(iter(data))[0], samples=2)
        assert device.operations["convolution"] > 0
        stored = SWAG.from_checkpoint("swag.ckpt", module.cuda(), data)
        assert stored.predict(next(iter(data))[0], samples=2).shape == probabilities.shape
    torch.testing.assert_close(probabilities.sum(1), torch.ones(steps.BATCH))


class Synchronizing(SingleDeviceStrategy):
    """Swaps the BatchNorm layers as DDP does with `sync_batchnorm=True`."""

    def setup(self, trainer):
        TorchSyncBatchNorm().apply(self.model)
        super().setup(trainer)

    def teardown(self):
        TorchSyncBatchNorm().revert(self.model)
        super().teardown()


def test_an_average_brings_its_statistics_to_the_layers_that_replace_sync_batchnorm():
    swa = SWA(1, serve=False)
    with imitated_cuda():
        module = fit([swa], "cuda", strategy=Synchronizing("cuda:0")).module
        with swa.applied():
            assert_statistics_fit(module.state_dict())
