"""The parts that speed up a short run of a classifier."""

from functools import partial

import pytest
import torch
from torch import nn

from lightning_tricks.analysis import initialize
from lightning_tricks.callbacks import EMA
from lightning_tricks.data import ImageData
from lightning_tricks.deploy import freeze
from lightning_tricks.layers import PatchWhitening
from lightning_tricks.networks import NFResNet, ResNet
from lightning_tricks.optim import ConvMuon
from lightning_tricks.tasks import Classifier
from tests.helpers import make_trainer, write_images

SMALL = {"depth": [1, 1], "widths": [8, 8], "strides": [2, 2], "branch": "basic", "num_classes": 10}
QUICK = SMALL | {"stem": "whitened", "stem_width": 8, "downsample": "max", "head_pool": "max"}


def covariance(layer, images):
    features = layer(images)[:, : layer.out_channels // 2].transpose(0, 1).flatten(1)
    return features @ features.T / features.shape[1]


def test_patches_come_out_white_and_with_both_signs():
    images = torch.randn(64, 3, 12, 12).cumsum(1).cumsum(3)
    layer = PatchWhitening()
    layer.fit(images)
    torch.testing.assert_close(covariance(layer, images), torch.eye(12), atol=0.01, rtol=0)
    positive, negative = layer(images).chunk(2, 1)
    torch.testing.assert_close(positive, -negative)


def test_grey_images_in_colour_amplify_nothing():
    images = torch.randn(64, 1, 12, 12).expand(-1, 3, -1, -1)
    layer = PatchWhitening()
    layer.fit(images)
    variances = covariance(layer, images).diag().sort().values
    assert variances.tolist() == pytest.approx([0] * 8 + [1] * 4, abs=0.01)


def test_a_classifier_fits_the_whitening_once():
    network = NFResNet(in_channels=1, **QUICK)
    data = ImageData(batch_size=2000, val_fraction=0)
    make_trainer(max_steps=1).fit(Classifier(network), data)
    whitening = network.stem[0]
    images, _ = next(iter(data.train_dataloader()))
    torch.testing.assert_close(covariance(whitening, images), torch.eye(4), atol=0.01, rtol=0)
    filters = whitening.filters.clone()
    make_trainer(max_steps=1).fit(Classifier(network), ImageData(std=[0.1]))
    assert whitening.filters.equal(filters)


@pytest.mark.parametrize("buffers", ["average", "recompute"])
def test_an_average_from_the_first_step_has_the_fitted_whitening(buffers):
    network = NFResNet(in_channels=1, **QUICK)
    average = EMA(0.9, warmup=False, buffers=buffers)
    make_trainer(max_steps=2, callbacks=average).fit(Classifier(network), ImageData())
    images, _ = next(ImageData(batch_size=2000).unaugmented_batches(2000))
    white = covariance(network.stem[0], images)
    torch.testing.assert_close(white, torch.eye(4), atol=0.02, rtol=0)


@pytest.mark.parametrize("kind", [partial(NFResNet, skip_init=1), ResNet])
@pytest.mark.parametrize("side", [3, 9, 32])
def test_pooled_networks_take_any_size_and_freeze(kind, side):
    network = kind(**QUICK).eval()
    images = torch.randn(2, 3, side, side)
    assert {layer.stride for layer in network.blocks.modules() if isinstance(layer, nn.Conv2d)} == {
        (1, 1)
    }
    frozen = freeze(network, images, dtype=torch.float32, calls=0)
    torch.testing.assert_close(frozen(images), network(images), atol=1e-5, rtol=1e-4)


def test_each_image_is_mirrored_in_every_second_epoch(tmp_path):
    class Watching(Classifier):
        def training_step(self, batch, batch_idx):
            epochs.append({image.numpy().tobytes(): image for image in batch[0]})
            return super().training_step(batch, batch_idx)

    epochs = []
    photos = write_images(tmp_path / "photos", {"a": 20, "b": 20})
    data = ImageData(photos, 64, val_fraction=0, flip="alternate")
    make_trainer(max_epochs=3).fit(Watching(NFResNet(**SMALL)), data)
    first, second, third = epochs
    assert first.keys() == third.keys()
    assert second.keys() == {image.flip(-1).numpy().tobytes() for image in first.values()}
    plain = {image.numpy().tobytes() for image in next(data.unaugmented_batches(64))[0]}
    assert 10 <= len(first.keys() & plain) <= 30


def test_identity_passes_the_input_on_and_leaves_other_filters():
    network = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.Conv2d(8, 4, 3))
    before = [layer.weight.clone() for layer in network]
    initialize(network, "identity")
    images = torch.randn(2, 3, 6, 6)
    torch.testing.assert_close(network[0](images)[:, :3], images)
    assert network[0].weight[3:].equal(before[0][3:])
    assert network[1].weight.equal(before[1])


def test_a_step_with_a_fixed_norm_forgets_the_scale_of_the_filters():
    start = torch.randn(6, 4, 3, 3)
    gradient = torch.randn_like(start)

    def stepped(weight, **options):
        weight = nn.Parameter(weight.clone())
        weight.grad = gradient.clone()
        ConvMuon([weight], **options).step()
        return weight

    expected = stepped(start * 2 * 6**0.5 / start.norm(), weight_decay=0)
    for scale in 0.01, 30:
        torch.testing.assert_close(stepped(start * scale, filter_norm=2), expected)
