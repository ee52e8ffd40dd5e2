"""DDP on two imitated devices: `torchrun --nproc-per-node=2 -m tests.devices.two_ranks FOLDER`."""

import os
import sys
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.nn.modules import batchnorm
from torch.nn.parallel import DistributedDataParallel

from lightning_tricks.callbacks import EMA, SWAG
from tests.callbacks import toys
from tests.callbacks.discovered import NAMES, build
from tests.devices import steps
from tests.devices.imitation import CUDA, imitated_cuda
from tests.devices.test_callbacks import Toy
from tests.helpers import make_trainer


class Strategy(DDPStrategy):
    def __init__(self):
        super().__init__(parallel_devices=[CUDA, CUDA], process_group_backend="gloo")

    def determine_ddp_device_ids(self):
        return None


def with_buckets_on(device, name):
    """DDP makes its buckets in C++, which sees the real device."""
    method = getattr(DistributedDataParallel, name)

    def placed(*args, **kwargs):
        with device.setting(is_allocating=True, is_checking=False):
            return method(*args, **kwargs)

    return mock.patch.object(DistributedDataParallel, name, placed)


def synchronized_norm(x, weight, bias, mean, variance, eps, momentum, *_):
    """Stands for kernels that only GPUs have. Like them, it waits for every rank."""
    dist.all_reduce(x.new_zeros(1))
    return F.batch_norm(x, mean, variance, weight, bias, True, momentum, eps)


def fit(module, data, callbacks=(), **options):
    trainer = make_trainer(
        accelerator="cuda", devices=2, strategy=Strategy(), callbacks=list(callbacks), **options
    )
    trainer.fit(module, data, data)
    trainer.save_checkpoint("last.ckpt")
    return module


def check_callbacks():
    for name in NAMES:
        fit(Toy(nn.BatchNorm1d), toys.loader(), [build(name)], max_epochs=3)


def check_use_after_fit():
    for synchronizes in False, True:
        swag = SWAG(0, rank=2, serve=True)
        ema = EMA(0.5)
        module = Toy(nn.BatchNorm1d)
        fit(module, toys.loader(), [swag, ema], max_epochs=3, sync_batchnorm=synchronizes)
        served = module.net[1].running_mean.clone()
        for weights in ema.applied(), swag.sampled(torch.Generator().manual_seed(0)):
            with weights:
                assert not module.net[1].running_mean.equal(served)
        assert module.net[1].running_mean.equal(served)


def check_tasks():
    for name in "AdaNetClassifier", "MetricLearner", "StyleSeparation", "Detector":
        fit(steps.build(name), steps.loader(name), max_epochs=1, limit_val_batches=1)
    gan = steps.build("GAN")
    kinds = set()
    norm = next(layer for layer in gan.generator.modules() if isinstance(layer, nn.BatchNorm2d))
    norm.register_forward_hook(lambda layer, *_: kinds.add(type(layer)))
    fit(gan, steps.loader("GAN"), max_steps=2)
    assert kinds == {nn.SyncBatchNorm}
    assert type(norm) is nn.BatchNorm2d
    if dist.get_rank() == 0:
        assert gan.sample([0, 1]).isfinite().all()


def main():
    os.chdir(sys.argv[1])
    dist.init_process_group("gloo")
    with (
        imitated_cuda() as device,
        mock.patch.object(torch.cuda, "device_count", return_value=2),
        mock.patch.object(batchnorm.sync_batch_norm, "apply", synchronized_norm),
        with_buckets_on(device, "__init__"),
        with_buckets_on(device, "_pre_forward"),
    ):
        check_callbacks()
        check_use_after_fit()
        check_tasks()
    print("All ranks are done.")


if __name__ == "__main__":
    main()
