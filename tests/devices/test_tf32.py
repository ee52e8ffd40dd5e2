"""Checks and scores hold on cards that round the factors of fp32 products."""

import pytest
import torch
from torch import nn

from lightning_tricks.analysis.extractors import RANDOM, load_extractor
from lightning_tricks.analysis.generator_scores import GeneratorScores
from lightning_tricks.core.tf32 import without_tf32
from lightning_tricks.deploy import freeze, save_onnx
from tests.devices import steps, tf32
from tests.devices.imitation import CUDA, imitated_cuda


@pytest.fixture(autouse=True)
def products_too():
    """Convolutions use TF32 by default, and Lightning advises it for matrix products."""
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


def deep_network(images):
    layers = [nn.Conv2d(3, 8, 1)]
    for _ in range(12):
        layers += [nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8, momentum=1.0), nn.ReLU()]
    network = nn.Sequential(*layers)
    network(images)
    return network.eval()


def test_the_imitation_rounds_until_it_is_told_not_to():
    images = torch.randn(4, 3, 8, 8)
    network = deep_network(images)
    exact = network(images)
    with imitated_cuda(rounds_to_tf32=True):
        network.to(CUDA)
        with without_tf32():
            torch.testing.assert_close(network(images.to(CUDA)).cpu(), exact)
        assert (network(images.to(CUDA)).cpu() - exact).norm() > 2e-3 * exact.norm()
    assert tf32.is_allowed("mm")
    assert torch.backends.cudnn.allow_tf32


def test_freeze_accepts_its_own_result():
    images = torch.randn(4, 3, 8, 8)
    network = deep_network(images)
    exact = network(images)
    with imitated_cuda(rounds_to_tf32=True):
        frozen = freeze(network.to(CUDA), images.to(CUDA), dtype=torch.float32, calls=0)
        assert (frozen(images.to(CUDA)).cpu() - exact).norm() < 0.05 * exact.norm()


def test_the_onnx_check_accepts_a_right_file(tmp_path):
    images = torch.randn(4, 3, 8, 8)
    network = deep_network(images)
    with imitated_cuda(rounds_to_tf32=True):
        save_onnx(network.to(CUDA), tmp_path / "network.onnx", {"images": images})
    assert (tmp_path / "network.onnx").exists()


def test_a_gans_features_are_those_of_the_cpu():
    images, labels = next(iter(steps.loader("GAN")))

    def features(device):
        scores = GeneratorScores(load_extractor(RANDOM).to(device))
        sampler = steps.build("GAN").to(device).sampler
        scores.update(images.to(device), labels.to(device), sampler, None)
        return scores.real[0][0].cpu()

    expected = features("cpu")
    with imitated_cuda(rounds_to_tf32=True):
        torch.testing.assert_close(features(CUDA), expected)
