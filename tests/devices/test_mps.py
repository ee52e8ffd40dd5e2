"""No backward pass pools in channels-last layout on MPS. All other tests here refuse float64."""

import pytest
import timm
import torch

from lightning_tricks.networks import NFResNet, YOLOv3
from lightning_tricks.tasks import Classifier
from tests.devices import steps
from tests.devices.imitation import CUDA, DeviceError, imitated_cuda
from tests.helpers import make_trainer

MODULES = {
    "NFResNet": lambda: Classifier(NFResNet([1, 1], 3, 1, [8, 16], downsample="average")),
    "timm": lambda: Classifier(timm.create_model("test_resnet", num_classes=3, in_chans=1)),
    "PretrainedClassifier": steps.TASKS["PretrainedClassifier"],
    "GAN": steps.gan,
}


def test_the_imitation_refuses_it():
    with imitated_cuda(pools_as_mps=True):
        maps = torch.ones(2, 3, 4, 4, device=CUDA).to(memory_format=torch.channels_last)
        pooled = torch.max_pool2d(maps.requires_grad_(), 2)
        with pytest.raises(DeviceError, match="channels-last"):
            pooled.sum().backward()


@pytest.mark.parametrize("name", MODULES)
def test_tasks_train(name):
    trainer_options = {"accelerator": "cuda", "max_steps": 2}
    with imitated_cuda(pools_as_mps=True) as device:
        make_trainer(**trainer_options).fit(MODULES[name](), steps.loader(name))
    assert any("pool2d" in name and "backward" in name for name in device.operations)


def test_networks_that_choose_that_layout_train_outside_a_task():
    with imitated_cuda(pools_as_mps=True) as device:
        maps = YOLOv3(3, "tiny", width=0.05).to(CUDA)(torch.rand(2, 3, 64, 64, device=CUDA))
        sum(part.sum() for part in maps).backward()
        gan = steps.gan().to(CUDA)
        labels = torch.arange(2, device=CUDA)
        noise = torch.randn(2, gan.generator.noise_size, device=CUDA)
        gan.discriminator(gan.generator(noise, labels), labels).sum().backward()
    assert device.operations["avg_pool2d_backward"] > 0
    assert device.operations["max_pool2d_with_indices_backward"] > 0
