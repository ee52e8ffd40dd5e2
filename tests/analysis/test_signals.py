import copy
from functools import partial

import pytest
import timm
import torch
import torchvision
from torch import nn

from lightning_tricks.analysis import plot_signals, signal_propagation
from lightning_tricks.analysis.blocks import find_blocks
from lightning_tricks.networks import NFRegNet, NFResNet, ResNet
from lightning_tricks.tasks import Classifier
from tests.callbacks.transformers_toys import batch_for, bert, gpt2

# The first and last block of each stage of a ResNet-50.
FIRST, LAST = [0, 3, 7, 13], [2, 6, 12, 15]


def measure(network, size=128, **options):
    return signal_propagation(network, torch.randn(4, 3, size, size), **options)


def assert_grows_and_resets(variance):
    for index in range(1, 16):
        assert (variance[index] < variance[index - 1]) == (index in FIRST)


def test_batch_norm_before_relu_grows_resets_and_shifts_the_mean():
    signal = measure(ResNet(ordering="bn_relu_conv"))
    assert_grows_and_resets(signal.variance)
    assert signal.variance[LAST].tolist() == pytest.approx([2.84, 3.43, 4.78, 2.73], rel=0.12)
    assert signal.residual_variance.mean() == pytest.approx(0.68, rel=0.1)
    assert signal.mean_squared.min() > 0.4
    assert (signal.mean_squared[LAST] > 1.4 * signal.mean_squared[FIRST]).all()


def test_batch_norm_after_relu_grows_by_one_without_a_shift():
    signal = measure(ResNet(ordering="relu_bn_conv"))
    assert_grows_and_resets(signal.variance)
    assert signal.variance[LAST].tolist() == pytest.approx([4, 5, 7, 4], rel=0.1)
    assert signal.residual_variance.tolist() == pytest.approx([1] * 16, rel=0.1)
    assert signal.mean_squared.max() < 0.02


def test_weight_standardisation_removes_the_shift_and_follows_theory():
    signal = measure(NFResNet(), size=224, skip_gain=1)
    assert_grows_and_resets(signal.variance)
    assert signal.mean_squared.max() < 0.01
    assert signal.variance[FIRST].tolist() == pytest.approx([1.06, 1.05, 1.05, 1.03], rel=0.1)
    assert signal.variance[LAST].tolist() == pytest.approx([1.14, 1.17, 1.24, 1.10], rel=0.1)
    assert 0.78 < signal.residual_variance.min() < signal.residual_variance.max() < 1.1
    assert signal.expected_variance[LAST].tolist() == pytest.approx([1.12, 1.16, 1.24, 1.12])


def test_the_mean_shifts_without_weight_standardisation():
    def plain_conv(*args, **kwargs):
        conv = nn.Conv2d(*args, **kwargs)
        nn.init.kaiming_normal_(conv.weight, nonlinearity="linear")
        return conv

    signal = measure(NFResNet(conv=plain_conv), skip_gain=1)
    assert signal.mean_squared.min() > 1
    assert signal.mean_squared[-1] > 3 * signal.mean_squared[0]


def test_silent_branches_are_measured_before_skipinit():
    signal = measure(NFResNet([3]), size=64)
    assert signal.variance.tolist() == pytest.approx([signal.variance[0].item()] * 3)
    assert signal.expected_variance.tolist() == [1, 1, 1]
    assert signal.residual_variance.min() > 0.7


@pytest.mark.parametrize(
    ("make", "blocks", "first_branch_end"),
    [
        (NFRegNet, 16, "blocks.0.branch"),
        (torchvision.models.resnet18, 8, "layer1.0.bn2"),
        (torchvision.models.regnet_x_400mf, 22, "trunk_output.block1.block1-0.f"),
        (torchvision.models.mobilenet_v3_small, 11, "features.1.block"),
        (lambda: timm.create_model("resnet26", zero_init_last=False), 8, "layer1.0.bn3"),
        (lambda: timm.create_model("resnetv2_50"), 16, "stages.0.blocks.0.conv3"),
        (lambda: timm.create_model("nf_resnet26"), 8, "stages.0.0.conv3"),
    ],
)
def test_blocks_and_branches_are_found(make, blocks, first_branch_end):
    network, seen = make(), []
    network.get_submodule(first_branch_end).register_forward_hook(
        lambda module, args, output: seen.append(output.var((0, 2, 3), correction=0).mean())
    )
    signal = measure(network, size=64)
    assert len(signal.names) == len(signal.variance) == blocks
    torch.testing.assert_close(signal.residual_variance[0], seen[0])


def test_tokens_have_their_channels_last():
    network, seen = timm.create_model("test_vit", img_size=32), []
    network.blocks[0].register_forward_hook(lambda module, args, output: seen.append(output))
    signal = measure(network, size=32)
    torch.testing.assert_close(signal.variance[0], seen[0].var((0, 1), correction=0).mean())


def test_patterns_serve_any_network():
    network = nn.Sequential(*(nn.Sequential(nn.Linear(5, 5), nn.Tanh()) for _ in range(2)))
    x = torch.randn(64, 5)
    with pytest.raises(ValueError, match="Name the modules"):
        signal_propagation(network, x)
    with pytest.raises(ValueError, match="No module matches 'layer'"):
        signal_propagation(network, x, blocks="layer")
    assert signal_propagation(network, x, blocks="*").residual_variance.isnan().all()
    signal = signal_propagation(network, x, blocks="*", branches="*.0")
    assert signal.names == ["0", "1"]
    torch.testing.assert_close(signal.mean_squared[1], network(x).mean(0).square().mean())
    torch.testing.assert_close(
        signal.residual_variance[0], network[0][0](x).var(0, correction=0).mean()
    )


@pytest.mark.parametrize("make", [ResNet, NFResNet])
def test_nothing_is_changed(make):
    network, x = make([1, 1], dropout=0.5, stochastic_depth=0.5), torch.randn(4, 3, 32, 32)
    network.blocks[0].eval()
    network.register_forward_pre_hook(lambda module, args: args[0] + torch.rand(1))
    state, rng = copy.deepcopy(network.state_dict()), torch.get_rng_state()
    modes = [module.training for module in network.modules()]
    signal_propagation(network, x, skip_gain=1)
    torch.testing.assert_close(network.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), rng)
    assert [module.training for module in network.modules()] == modes
    assert not any(module._forward_hooks for module in network.modules())


def test_theory_knows_of_averaged_shortcuts():
    signal = measure(NFResNet([1, 2], downsample="average", stem="small"), size=32, skip_gain=1)
    assert signal.variance.tolist() == pytest.approx(signal.expected_variance.tolist(), rel=0.15)


def test_a_block_that_runs_twice_is_listed_once():
    network = Classifier(NFResNet([2]), flip_average=True)
    assert measure(network, size=16).names == ["network.blocks.0", "network.blocks.1"]


@pytest.mark.parametrize(
    ("make", "stack", "branch_end"),
    [(gpt2, "transformer.h", "mlp"), (bert, "bert.encoder.layer", "output.dense")],
)
def test_transformers_are_measured_by_channel_and_without_padding(make, stack, branch_end):
    network = make()
    batch = batch_for(make)
    seen = []
    block = network.get_submodule(f"{stack}.1")
    for part in block.get_submodule(branch_end), block:
        part.register_forward_hook(lambda module, args, output: seen.append(output))
    signal = signal_propagation(network, batch)
    assert signal.names == [f"{stack}.{index}" for index in range(3)]
    branch, output = (values[batch["attention_mask"].bool()] for values in seen)
    close = partial(torch.testing.assert_close, rtol=1e-4, atol=0)
    close(signal.mean_squared[1], output.mean(0).square().mean())
    close(signal.residual_variance[1], branch.var(0, correction=0).mean())


def test_a_planted_mean_is_read_in_gpt2_and_a_weak_signal_fills_its_axes():
    network = gpt2()
    for ax in plot_signals({"": signal_propagation(network, batch_for(gpt2))}).axes:
        assert ax.dataLim.y1 > 0.3 * ax.get_ylim()[1]
        assert ax.get_xlabel() == "transformer.h.*"
    network.transformer.h[0].mlp.c_proj.bias.data = torch.tensor([3.0, -3.0] * 8)
    signal = signal_propagation(network, batch_for(gpt2))
    assert signal.mean_squared[0].item() == pytest.approx(9, rel=0.01)


@pytest.mark.parametrize("batch_first", [False, True])
def test_torchs_own_transformer(batch_first):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=batch_first)
    network = nn.TransformerEncoder(layer, 2, enable_nested_tensor=batch_first)
    padding = torch.zeros(8, 8, dtype=torch.bool)
    padding[0, -1] = True
    inputs = {"src": torch.randn(8, 8, 8), "src_key_padding_mask": padding}
    signal = signal_propagation(network, inputs)
    assert signal.names == ["layers.0", "layers.1"]
    expected = network(**inputs).var((0, 1), correction=0).mean()
    torch.testing.assert_close(signal.variance[1], expected)


def test_a_repeated_class_is_a_block_whatever_its_name():
    class Mixer(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix = nn.Linear(5, 5)

    assert find_blocks(nn.ModuleDict({"h": nn.ModuleList([Mixer(), Mixer()])})) == ["h.0", "h.1"]


def test_an_unknown_channel_axis_is_named_or_warned_of():
    network = nn.Sequential(nn.Tanh())
    x = torch.randn(4, 5, 6)
    with pytest.warns(UserWarning, match="channel_axis="):
        signal_propagation(network, x, "0")
    signal = signal_propagation(network, x, "0", channel_axis=-1)
    torch.testing.assert_close(signal.variance[0], x.tanh().var((0, 1), correction=0).mean())
