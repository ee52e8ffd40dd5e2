import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from torch import nn

from lightning_tricks.analysis import WeightPath, initialize, rescale, sharpness, signal_propagation
from lightning_tricks.analysis.initialization import weighted_layers
from lightning_tricks.analysis.logistic import fit_linear
from lightning_tricks.data import ImageData, PCALighting
from lightning_tricks.layers import (
    ConstantVarianceBlock,
    MaxoutConv2d,
    ScalarAffine,
    WeightNormConv2d,
    Whitening,
)
from lightning_tricks.losses import UncertaintyWeightedSum, WeightedSum
from lightning_tricks.networks import NFResNet, ResNet
from lightning_tricks.optim import WarmupDecay


def test_sharpness_is_the_top_eigenvalue_of_the_whole_hessian():
    network = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()
    x, y = torch.randn(10, 3).double(), 5 * torch.randn(10, 2).double()
    named = dict(network.named_parameters())

    def loss(vector):
        parts = zip(named.items(), vector.split([p.numel() for p in named.values()]), strict=True)
        weights = {name: part.view_as(p) for (name, p), part in parts}
        return F.mse_loss(torch.func.functional_call(network, weights, x), y)

    hessian = torch.autograd.functional.hessian(loss, nn.utils.parameters_to_vector(named.values()))
    ours = sharpness(network, F.mse_loss, [(x[:3], y[:3]), (x[3:], y[3:])])
    assert ours == pytest.approx(torch.linalg.eigvalsh(hessian)[-1].item(), rel=1e-4)


@pytest.mark.parametrize("shape", ["line", "bezier", "polychain"])
def test_an_untrained_path_is_the_straight_line(shape):
    first, second, x = nn.Linear(3, 2), nn.Linear(3, 2), torch.randn(5, 3)
    path = WeightPath(nn.Linear(3, 2), first.state_dict(), second.state_dict(), shape)
    for t in 0, 0.3, 0.8, 1:
        torch.testing.assert_close(path.at(t)(x), first(x).lerp(second(x), t))


def test_the_probe_is_logistic_regression():
    features, labels = torch.randn(200, 5) * torch.arange(1, 6), torch.arange(200) % 3
    features[:, :3] += F.one_hot(labels)
    scaled = (features - features.mean(0)) / features.std(0)
    reference = LogisticRegression(C=1 / (200 * 1e-3), tol=1e-8).fit(scaled, labels)
    expected = torch.tensor(reference.predict_proba(scaled)).float()
    torch.testing.assert_close(
        fit_linear(features, labels)(features).softmax(1), expected, atol=2e-3, rtol=0
    )


def plain(**options):
    return ResNet([4, 4], 10, widths=[32, 64], branch="basic", stem="small", **options)


@pytest.mark.parametrize(
    ("method", "variance"),
    [("xavier", 2 / 600), ("kaiming", 2 / 400), ("lecun", 1 / 400), ("orthogonal", 1 / 400)],
)
def test_each_draw_has_its_variance(method, variance):
    initialize(layer := nn.Linear(400, 200), method)
    assert layer.weight.var().item() == pytest.approx(variance, rel=0.03)


@pytest.mark.parametrize("network", [lambda: plain(norm=nn.Identity), lambda: NFResNet([2, 2], 10)])
def test_lsuv_gives_every_layer_unit_variance(network):
    network, images, variances = network().eval(), 7 * torch.randn(8, 3, 16, 16), []
    initialize(network, "lsuv")
    rescale(network, images)
    for layer in weighted_layers(network):
        layer.register_forward_hook(lambda _, __, y: variances.append(y.var(correction=0).item()))
    network(images)
    assert variances == pytest.approx([1] * len(variances), abs=1e-3)


@pytest.mark.parametrize("ordering", ["bn_relu_conv", "conv_bn_relu"])
def test_zero_residual_silences_every_branch(ordering):
    initialize(network := plain(ordering=ordering), "zero_residual")
    assert not signal_propagation(network, torch.randn(4, 3, 8, 8)).residual_variance.any()


def test_fixup_scales_branches_by_depth_and_starts_at_even_odds():
    initialize(network := plain(norm=ScalarAffine), "fixup", torch.randn(2, 3, 8, 8))
    first = network.blocks[6].branch[0].weight
    assert first.var().item() == pytest.approx(2 / (64 * 9) / 8, rel=0.05)
    assert not network(torch.randn(2, 3, 8, 8)).any()


def test_constant_variance_blocks_keep_it_and_can_be_saved():
    from lightning_tricks.storage.specs import describe

    network = NFResNet([12], 10, widths=[64], stem="small", alpha=0.5, block=ConstantVarianceBlock)
    signal = signal_propagation(network, torch.randn(8, 3, 32, 32), skip_gain=1)
    torch.testing.assert_close(signal.expected_variance, torch.ones(12))
    assert 0.6 < signal.variance.min() < signal.variance.max() < 1.2
    torch.testing.assert_close(
        signal.pixel_norm, (signal.variance + signal.mean_squared).sqrt(), atol=0.1, rtol=0
    )
    assert (
        describe(network)["init_args"]["block"] == "lightning_tricks.layers.ConstantVarianceBlock"
    )


def test_whitening_flattens_the_leading_components():
    images = (
        torch.randn(2000, 16) * torch.logspace(2, 0, 16) @ torch.linalg.qr(torch.randn(16, 16)).Q
        + 3
    )
    (layer := Whitening((1, 4, 4), 6)).fit(images := images.view(-1, 1, 4, 4))
    spreads = torch.linalg.svdvals(layer(images).flatten(1))
    torch.testing.assert_close(spreads[:7], spreads[0].expand(7), rtol=1e-2, atol=0)
    assert layer(images).mean(0).abs().max() < 1e-3


def test_maxout_and_weight_norm_follow_their_definitions():
    x, maxout, normed = torch.randn(2, 3, 5, 5), MaxoutConv2d(3, 4, 3), WeightNormConv2d(3, 4, 3)
    pieces = [F.conv2d(x, maxout.weight[i::2], maxout.bias[i::2]) for i in (0, 1)]
    torch.testing.assert_close(maxout(x), torch.maximum(*pieces))
    weight = torch._weight_norm(normed.weight, normed.gain.view(4, 1, 1, 1))
    torch.testing.assert_close(normed(x), F.conv2d(x, weight, normed.bias))


def test_lighting_is_one_colour_for_the_image_and_mostly_grey():
    shifts = torch.stack([PCALighting()(torch.full((3, 2, 2), 0.5)) - 0.5 for _ in range(300)])
    assert shifts.std((2, 3)).max() == 0
    assert torch.linalg.svdvals(shifts[..., 0, 0])[0] / 300**0.5 == pytest.approx(0.02175, rel=0.15)


def test_learned_loss_weights_settle_at_the_inverse_of_their_terms():
    terms = {"a": torch.tensor(4.0), "b": torch.tensor(0.5)}
    assert WeightedSum({"a": 2})(terms) == 8.5
    optimizer = torch.optim.SGD(
        (total := UncertaintyWeightedSum({"a": 1, "b": 3})).parameters(), 0.2
    )
    for _ in range(100):
        optimizer.zero_grad()
        total(terms).backward()
        optimizer.step()
    assert [(-s).exp().item() for s in total.log_variances.values()] == pytest.approx(
        [0.25, 2], rel=1e-3
    )


def test_folds_share_out_the_images_and_subsets_differ_by_seed():
    held = [ImageData(fold=(index, 5)).splits["val"] for index in range(5)]
    rows = {image.tobytes() for part in held for image in part.images}
    assert sum(map(len, held)) == len(rows) == 1797
    first, second = (ImageData(train_fraction=0.5, subset_seed=seed).splits for seed in (0, 1))
    assert (first["val"].images == second["val"].images).all()
    assert 800 < len(first["train"]) < 820
    assert (first["train"].images != second["train"].images).any()


@pytest.mark.parametrize(("decay", "last"), [("inverse_sqrt", 0.5), ("constant", 1)])
def test_schedules_that_do_not_reach_zero(decay, last):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1.0)
    schedule = WarmupDecay(optimizer, 0.25, decay, 16)
    for _ in range(15):
        optimizer.step()
        schedule.step()
    assert schedule.get_last_lr() == [last]
