"""Every task in a small form, and what one of its training steps costs on the imitated device."""

from functools import partial

import lightning.pytorch as pl
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from lightning_tricks import losses, networks, tasks
from lightning_tricks.layers import HashedLinear
from tests.devices.imitation import CUDA, imitated_cuda
from tests.helpers import make_trainer

CLASSES = 3
BATCH = 8
STEPS = 4


def nf_resnet():
    return networks.NFResNet([2], CLASSES, 1, [8], stem="small", stem_width=4, skip_init=1)


def mlp(**options):
    return networks.MLP((1, 8, 8), CLASSES, [8, 8], activation=nn.Tanh, **options)


def gan(**options):
    generator = networks.BigGANGenerator(8, CLASSES, 2, 1, embedding_size=4)
    return tasks.GAN(generator, networks.BigGANDiscriminator(8, CLASSES, 2, 1), **options)


def detector(**options):
    return tasks.Detector(networks.YOLOv3(CLASSES, "tiny", width=0.05, reach=2), **options)


def task(cls, network, **settings):
    return lambda **options: cls(network(), **settings, **options)


TASKS = {
    "Classifier": task(tasks.Classifier, nf_resnet),
    "Classifier, mixing and class weights": task(
        tasks.Classifier, nf_resnet, mixup=1.0, cutmix=1.0, class_weights=[1.0, 2.0, 3.0]
    ),
    "MultiLabelClassifier": task(tasks.MultiLabelClassifier, mlp),
    "AdaNetClassifier": task(tasks.AdaNetClassifier, partial(networks.AdaNet, 8, CLASSES, 1)),
    "ImportanceClassifier": task(tasks.ImportanceClassifier, mlp),
    "HashedClassifier": task(
        tasks.HashedClassifier,
        partial(mlp, head=partial(HashedLinear, retrieved=2, tables=4, rehash_every=2)),
    ),
    "PretrainedClassifier": task(
        tasks.PretrainedClassifier,
        partial(networks.ConvNet, CLASSES, 1, widths=[4, 4, 4]),
        pretraining=0.5,
    ),
    "TargetPropagation": task(tasks.TargetPropagation, mlp),
    "StyleSeparation": task(
        tasks.StyleSeparation, partial(networks.StyleAutoencoder, (1, 8, 8), CLASSES, 2, [8])
    ),
    "MetricLearner": task(tasks.MetricLearner, mlp),
    "GAN": partial(gan, augment=["color", "translation", "cutout"]),
    "Detector": detector,
    "Detector, nearby anchors and multi-scale": lambda **options: detector(
        assigner=losses.NearbyAnchors(),
        objectness_loss=losses.OverlapObjectness(),
        box_loss=losses.CompleteIoULoss(),
        multi_scale=(64, 64),
        **options,
    ),
    "Detector, dual thresholds": lambda **options: detector(
        assigner=losses.DualThresholds(), **options
    ),
}


def boxes(count, rng):
    corners = torch.rand(count, 2, generator=rng) * 16
    return {
        "boxes": torch.cat([corners, corners + 2 + torch.rand(count, 2, generator=rng) * 14], 1),
        "labels": torch.randint(CLASSES, (count,), generator=rng),
        "iscrowd": torch.arange(count) == 2,
        "difficult": torch.arange(count) == 3,
    }


def loader(name, batch=BATCH):
    rng = torch.Generator().manual_seed(0)
    if name.startswith("Detector"):
        batches = [
            (
                torch.rand(batch, 3, 32, 32, generator=rng),
                [boxes((image + step) % 5, rng) for image in range(batch)],
            )
            for step in range(STEPS)
        ]
        return DataLoader(batches, batch_size=None)
    images = torch.rand(STEPS * batch, 1, 8, 8, generator=rng) * 2 - 1
    return DataLoader([(image, index % CLASSES) for index, image in enumerate(images)], batch)


def build(name, **options):
    torch.manual_seed(0)
    return TASKS[name](**options)


class Meter(pl.Callback):
    """Notes the waits and operations from the start of each batch to that of the next."""

    def __init__(self, device):
        self.device = device
        self.steps = []

    def on_train_batch_start(self, *_):
        self.steps.append((list(self.device.waits), self.device.operations.total()))
        self.device.waits.clear()
        self.device.operations.clear()


def step_cost(module, data, callbacks=(), **options):
    """Return the waits and the operations of the costliest step after the first."""
    with imitated_cuda() as device:
        meter = Meter(device)
        trainer = make_trainer(
            accelerator="cuda", max_epochs=1, callbacks=[meter, *callbacks], **options
        )
        trainer.fit(module, data)
    waits, operations = zip(*meter.steps[2:], strict=True)
    return max(waits, key=len), max(operations)


def resnet_50_operations(dtype):
    """Count a forward and a backward pass of our NF-ResNet-50 and of timm's, in channels-last."""
    counts = {}
    for name, network in {
        "ours": networks.NFResNet(50),
        "timm": timm.create_model("nf_resnet50", drop_path_rate=0.1),
    }.items():
        with imitated_cuda() as device:
            network.to(CUDA, memory_format=torch.channels_last)
            images = torch.randn(2, 3, 32, 32).to(CUDA, memory_format=torch.channels_last)
            labels = torch.arange(2, device=CUDA)
            device.operations.clear()
            with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
                loss = F.cross_entropy(network(images), labels)
            loss.backward()
        counts[name] = device.operations
    return counts
