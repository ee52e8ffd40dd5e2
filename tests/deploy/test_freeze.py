import copy
import pickle
import shutil

import pytest
import timm
import torch
from torch import nn
from torch.nn.utils import parametrizations

from lightning_tricks import layers, networks
from lightning_tricks.deploy import freeze
from tests.helpers import run_python

GAN = {"resolution": 16, "num_classes": 3, "width": 4, "attention": [8]}


def images(count):
    return (torch.randn(count, 3, 32, 32),)


def noise(count):
    return torch.randn(count, 12), torch.arange(count) % 3


class Viewing(nn.Conv2d):
    def forward(self, x):
        return super().forward(x).view(len(x), -1)


CASES = {
    "NFResNet": (lambda: networks.NFResNet([2, 2], 5, se_ratio=0.25, skip_init=1), images),
    "NFRegNet": (lambda: networks.NFRegNet("b0", 5, width=0.25, skip_init=1), images),
    "plain NF": (lambda: networks.NFResNet([2], 5, conv=nn.Conv2d, skip_init=1), images),
    "ResNet": (lambda: networks.ResNet([1, 1], 5, ordering="conv_bn_relu"), images),
    "AdaNet": (lambda: networks.AdaNet(8, 5), images),
    "YOLOv3": (lambda: networks.YOLOv3(2, "spp", width=0.05), images),
    "generator": (lambda: networks.BigGANGenerator(**GAN, noise_size=12), noise),
    "deep generator": (lambda: networks.BigGANDeepGenerator(**GAN, noise_size=12), noise),
    "discriminator": (
        lambda: networks.BigGANDiscriminator(32, 3, 4),
        lambda n: (*images(n), noise(n)[1]),
    ),
    "timm": (lambda: timm.create_model("resnet10t", num_classes=5), images),
    "parametrized": (lambda: parametrizations.spectral_norm(nn.Conv2d(3, 4, 3)), images),
    "viewing": (lambda: Viewing(3, 4, 3), images),
}
FOLDED = layers.StandardizedConv2d, layers.SpectralConv2d, layers.SpectralLinear, layers.Gain


def trained(name):
    make, inputs = CASES[name]
    network = make()
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += (
                0.05 * torch.randn_like(parameter) * (parameter.ndim < 2 or not parameter.any())
            )
        for _ in range(20):
            network(*inputs(4))
    return network, inputs


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", CASES)
def test_it_equals_the_original_at_any_batch_size_and_leaves_it_alone(name, dtype):
    network, inputs = trained(name)
    examples, before, rng = inputs(2), copy.deepcopy(network.state_dict()), torch.get_rng_state()
    frozen = freeze(network, *examples, dtype=dtype, calls=0)
    assert network.training
    assert torch.get_rng_state().equal(rng)
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)
    assert not any(isinstance(module, FOLDED) for module in frozen.modules())
    if name in ("ResNet", "AdaNet", "YOLOv3"):
        assert not any(isinstance(module, nn.BatchNorm2d) for module in frozen.modules())
    frozen = pickle.loads(pickle.dumps(frozen.train()))
    for count in 1, 5:
        ours, theirs = (
            net(*given) for given in [inputs(count)] for net in (frozen, network.eval())
        )
        for a, b in zip(
            *((x if isinstance(x, list) else [x]) for x in (ours, theirs)), strict=True
        ):
            assert a.dtype == torch.float32
            assert (a - b).norm() <= (1e-4 if dtype == torch.float32 else 0.08) * b.norm()


def test_half_precision_is_dropped_where_it_would_change_the_result():
    layer = nn.Linear(2, 1, bias=False)
    layer.weight.data = torch.tensor([[1000.0, -1001]])
    assert (
        freeze(layer, torch.ones(4, 2), dtype=torch.bfloat16, calls=0).compute_dtype
        == torch.float32
    )


def test_a_fold_that_would_be_wrong_is_noticed():
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
    network[1].register_forward_hook(lambda _, __, output: -output)
    with pytest.raises(RuntimeError, match="is off by"):
        freeze(network, *images(2))


SCRIPT = """
import torch
from lightning_tricks.deploy import freeze, freezing, frozen
from lightning_tricks.networks import NFResNet
times = iter([1, 1, 0] * 2)
freezing.seconds_of = frozen.seconds_of = lambda *_: next(times)
freezing.GRAPH_SECONDS = float("inf")
for _ in range(2):
    network = NFResNet([1], 4, widths=[8], stem_width=8, skip_init=1).eval()
    x = torch.randn(3, 3, 16, 16)
    frozen = freeze(network, x[:2], dtype=torch.float32)
    for rows in x[:2], x[1:], x:
        torch.testing.assert_close(frozen(rows), network(rows), atol=1e-5, rtol=1e-4)
    print(frozen.compiled)
    times = iter([1, 1, 0])
"""


@pytest.mark.parametrize("compiler", [True, False])
def test_compiled_networks_keep_their_own_weights_and_no_compiler_is_needed(
    compiler, monkeypatch, tmp_path
):
    if compiler and not shutil.which("g++"):
        pytest.skip("There is no C++ compiler.")
    if not compiler:
        monkeypatch.setenv("CXX", "absent")
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    assert run_python("-c", SCRIPT).split() == [str(compiler)] * 2
