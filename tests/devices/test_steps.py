"""A training step keeps the device busy: few waits, few operations, and the CPU's results."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_tricks import tasks
from lightning_tricks.callbacks import EMA, SWA, GradientClipping
from lightning_tricks.data import ImageData
from lightning_tricks.layers import StandardizedConv2d
from lightning_tricks.networks import NFResNet
from tests.devices import steps
from tests.devices.imitation import CUDA, imitated_cuda
from tests.helpers import make_trainer, write_images
from tests.tasks import detectors

# The number of triplets and the sizes of hash buckets depend on the data.
WAITING_ONCE = {"MetricLearner", "HashedClassifier"}


def test_no_task_is_left_out():
    assert set(tasks.__all__) <= steps.TASKS.keys()


@pytest.mark.parametrize("name", steps.TASKS)
def test_a_step_waits_at_most_once_and_trains_as_the_cpu_does(name):
    def sgd(groups):
        return torch.optim.SGD(groups, 1e-3, momentum=0.5)

    keys = ["generator_optimizer", "discriminator_optimizer"] if name == "GAN" else ["optimizer"]
    on_cpu = steps.build(name, **dict.fromkeys(keys, sgd))
    make_trainer(max_epochs=1).fit(on_cpu, steps.loader(name))
    module = steps.build(name, **dict.fromkeys(keys, sgd))
    waits, _ = steps.step_cost(module, steps.loader(name))
    assert len(waits) == (name in WAITING_ONCE), waits
    torch.testing.assert_close(module.state_dict(), on_cpu.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("callback", "precision", "count"),
    [(EMA, "32", 0), (SWA, "bf16-mixed", 0), (EMA, "16-mixed", 1), (GradientClipping, "32", 1)],
)
def test_callbacks_add_at_most_one_wait(callback, precision, count):
    added = callback(1.0) if callback is GradientClipping else callback(start=0)
    module = steps.build("Classifier")
    waits, _ = steps.step_cost(module, steps.loader("Classifier"), [added], precision=precision)
    assert len(waits) == count, waits


def test_only_the_detectors_copies_grow_with_the_batch():
    costs = [steps.step_cost(steps.build("Detector"), steps.loader("Detector", n)) for n in (2, 8)]
    # Each image's four tensors of targets are copied to the device.
    assert costs[1][1] - costs[0][1] == (8 - 2) * 4


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", ["Classifier", "Detector"])
def test_our_datamodules_add_no_wait(name, workers, tmp_path):
    if name == "Detector":
        detectors.write_dataset()
        data = detectors.data(num_workers=workers)
    else:
        root = write_images(tmp_path / "photos", {"a": 8, "b": 8, "c": 8})
        data = ImageData(root, channels=1, batch_size=4, shift=0.2, flip=True, num_workers=workers)
    waits, _ = steps.step_cost(steps.build(name), data, limit_val_batches=0)
    assert waits == []


@pytest.mark.parametrize("has_own_hook", [False, True])
def test_a_wrong_label_is_named_on_the_device_too(has_own_hook):
    module = steps.build("Detector")
    if has_own_hook:
        module.on_before_batch_transfer = lambda batch, index: batch
    data = steps.loader("Detector")
    data.dataset[1][1][0]["labels"][0] = 7
    with pytest.raises(ValueError, match="a label is 7"):
        steps.step_cost(module, data)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nf_resnet_50_needs_no_more_operations_than_timms(dtype):
    counts = steps.resnet_50_operations(dtype)
    assert counts["ours"]["convolution_backward"] == counts["timm"]["convolution_backward"] == 53
    assert counts["ours"].total() <= counts["timm"].total()


class Recomputed(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=False)


def two_derivatives(network, images):
    output = network(images)
    parameters = [p for p in network.parameters() if p.requires_grad]
    first = torch.autograd.grad(output.square().sum(), parameters, retain_graph=True)
    again = torch.autograd.grad(output.square().sum(), parameters, create_graph=True)
    second = torch.autograd.grad(sum(part.square().sum() for part in again), parameters)
    return [part.detach().cpu() for part in (output, *first, *second)]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_joint_standardisation_equals_each_layers_own(layout):
    network = NFResNet([2, 2], 3, 2, [16, 16], stem="small", stem_width=4, skip_init=1).eval()
    convs = [layer for layer in network.modules() if isinstance(layer, StandardizedConv2d)]
    for conv in convs:
        conv.gain.data.uniform_(0.5, 2)
        # These two filters lie below the floor.
        conv.weight.data[0] = 0.3
        conv.weight.data[1] *= 3e-3
    convs[2].weight.requires_grad_(False)
    network.to(memory_format=layout)
    images = torch.randn(2, 2, 6, 6)
    expected = two_derivatives(network, images)
    with imitated_cuda() as device:
        moved = copy.deepcopy(network).to(CUDA)
        moved(images.to(CUDA))
        assert device.operations["var_mean"] < len(convs) / 2
        actual = two_derivatives(moved, images.to(CUDA))
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours - theirs).norm() <= 1e-3 * theirs.norm() + 1e-7


def test_a_block_that_is_recomputed_standardises_by_itself():
    network = steps.nf_resnet().to("meta")
    network.blocks[1] = Recomputed(network.blocks[1].eval())
    network(torch.empty(2, 1, 8, 8, device="meta")).sum().backward()
    assert all(parameter.grad is not None for parameter in network.parameters())
