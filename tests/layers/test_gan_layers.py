import copy
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from lightning_tricks.layers import SelfAttention, SpectralConv2d, SpectralLinear
from lightning_tricks.layers.resampling import convolve_then_pool, upsample_then_convolve
from lightning_tricks.optim.statistics import refit_spectral_norms

CONVS = {
    **{f"{k}x{k}": partial(SpectralConv2d, 3, 5, k, padding=k // 2) for k in (1, 3, 5)},
    "plain": partial(nn.Conv2d, 3, 5, 3, padding=1),
    "dilated": partial(SpectralConv2d, 3, 5, 3, padding=2, dilation=2),
    "reflecting": partial(nn.Conv2d, 3, 5, 3, padding=1, padding_mode="reflect"),
}


def assert_same_outputs_and_gradients(fast, literal, module):
    images = torch.randn(2, 3, 6, 8, dtype=torch.float64, requires_grad=True)
    results = []
    for function in fast, literal:
        output = function(images)
        gradients = torch.autograd.grad(output.sin().sum(), [images, *module.parameters()])
        results.append((output, gradients))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@pytest.mark.parametrize("name", CONVS)
def test_fused_upsampling_equals_the_literal_form(name, mode):
    conv, upsample = CONVS[name]().double().eval(), nn.Upsample(scale_factor=2, mode=mode)
    fast = partial(upsample_then_convolve, upsample, conv)
    assert_same_outputs_and_gradients(fast, nn.Sequential(upsample, conv), conv)


@pytest.mark.parametrize("pool", [nn.AvgPool2d(2), nn.MaxPool2d(2)])
@pytest.mark.parametrize("name", CONVS)
def test_fused_pooling_equals_the_literal_form(name, pool):
    conv = CONVS[name]().double().eval()
    fast = partial(convolve_then_pool, conv, pool)
    assert_same_outputs_and_gradients(fast, nn.Sequential(conv, pool), conv)


def test_fusing_saves_operations():
    conv, pool, upsample = CONVS["plain"](), nn.AvgPool2d(2), nn.Upsample(scale_factor=2)

    def operations(function, *parts):
        with FlopCounterMode(display=False) as counter:
            function(*parts, torch.randn(1, 3, 8, 8))
        return counter.get_total_flops()

    assert operations(conv) == 2.25 * operations(convolve_then_pool, conv, pool)
    assert 4 * operations(conv) == 2.25 * operations(upsample_then_convolve, upsample, conv)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_spectral_norm_converges_to_the_largest_singular_value_with_its_gradient(layout):
    conv = CONVS["3x3"]().double().to(memory_format=layout)
    for _ in range(500):
        conv.effective_weight()

    def exact(images):
        sigma = torch.linalg.matrix_norm(conv.weight.flatten(1), 2)
        return F.conv2d(images, conv.weight / sigma, conv.bias, padding=1)

    assert_same_outputs_and_gradients(conv, exact, conv)


def test_spectral_norm_rests_in_evaluation_and_can_be_refitted_and_pickled():
    layer = SpectralLinear(6, 4).eval()
    before = layer.u.clone()
    layer(torch.randn(2, 6))
    assert layer.u.equal(before)
    refit_spectral_norms([layer])
    for twin in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert torch.linalg.matrix_norm(twin.effective_weight(), 2).item() == pytest.approx(1, 1e-4)


def test_attention_starts_as_the_identity_and_follows_its_formula():
    layer, features = SelfAttention(16).eval(), torch.randn(2, 16, 4, 6)
    assert layer(features).equal(features)
    layer.gain.data.fill_(0.7)
    key, value = (F.max_pool2d(f(features), 2).flatten(2) for f in (layer.key, layer.value))
    weights = torch.einsum("nchw,nck->nhwk", layer.query(features), key).softmax(-1)
    expected = features + 0.7 * layer.output(torch.einsum("nhwk,nck->nchw", weights, value))
    torch.testing.assert_close(layer(features), expected)


class PoolPaddings(TorchDispatchMode):
    """Collects the paddings that reach the backward kernel of average pooling."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.avg_pool2d_backward.default:
            self.seen.append(max(args[4]))
        return op(*args, **(kwargs or {}))


def test_fused_resampling_avoids_the_padded_pooling_kernel_that_is_wrong_on_cuda():
    conv = nn.Conv2d(3, 3, 3, padding=1).to(memory_format=torch.channels_last)
    images = torch.randn(2, 3, 8, 8)
    with PoolPaddings() as paddings:
        larger = upsample_then_convolve(nn.Upsample(scale_factor=2), conv, images)
        convolve_then_pool(conv, nn.AvgPool2d(2), larger).sum().backward()
    assert paddings.seen == [0, 0]
