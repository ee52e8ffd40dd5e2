"""Logistic regression on a network's features, as a layer that can take a head's place."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

#: Weights of ½‖W‖² beside the summed loss, on features of unit variance: scikit-learn's 1 / C.
PENALTIES = 1000.0, 300.0, 100.0, 30.0, 10.0, 3.0, 1.0
FOLDS = 5
#: So many held-out samples choose the penalty well enough, and further folds are skipped.
ENOUGH_HELD_OUT = 500


def fit_linear(features: Tensor, labels: Tensor, decay: float = 1e-3) -> nn.Linear:
    """Return multinomial logistic regression on standardised features, fitted by L-BFGS."""
    with _plain_autograd(torch.device("cpu")):
        features = features.float().cpu().clone()
        labels = labels.cpu().clone()
        mean = features.mean(0)
        std = features.std(0).nan_to_num().clamp_min(1e-6)
        linear = _zero_layer(features, int(labels.max()) + 1)
        _minimise(linear, (features - mean) / std, labels, decay)
    return _on_raw_features(linear, mean, std)


def fit_head(features: Tensor, targets: Tensor, outputs: int) -> nn.Linear:
    """Return logistic regression with the penalty that cross-validation finds likeliest.

    All features share one scale. Standardising each would give a unit that is nearly dead a huge
    weight, which strikes once fine-tuning wakes it.

    Args:
        features: A row for each sample.
        targets: Class indices, or a row of 0 and 1 for each sample with several labels.
        outputs: The number of classes, of which some may have no sample.
    """
    with _plain_autograd(features.device):
        features = features.float().clone()
        targets = targets.clone()
        mean = features.mean(0)
        scale = (features - mean).square().mean().sqrt().clamp_min(1e-12)
        scaled = (features - mean) / scale
        penalty = _best_penalty(scaled, targets, outputs)
        linear = _zero_layer(scaled, outputs)
        _minimise(linear, scaled, targets, penalty / len(scaled), pulls_bias=True)
    return _on_raw_features(linear, mean, scale)


def _best_penalty(features: Tensor, targets: Tensor, outputs: int) -> float:
    places = torch.arange(len(features), device=features.device)
    # Dealing the samples out class by class gives each fold its share of each.
    order = targets.argsort(stable=True) if targets.ndim == 1 else places
    folds = torch.empty_like(places).scatter_(0, order, places % FOLDS)
    losses = torch.zeros(len(PENALTIES))
    for fold in range(min(FOLDS, len(features))):
        held = folds == fold
        known = features[~held]
        linear = _zero_layer(features, outputs)
        for index, penalty in enumerate(PENALTIES):
            _minimise(linear, known, targets[~held], penalty / len(known), pulls_bias=True)
            losses[index] += _summed_loss(linear(features[held]), targets[held]).item()
        if (folds <= fold).sum() >= ENOUGH_HELD_OUT:
            break
    return PENALTIES[int(losses.argmin())]


@contextmanager
def _plain_autograd(device: torch.device) -> Iterator[None]:
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        yield


def _zero_layer(features: Tensor, outputs: int) -> nn.Linear:
    linear = nn.utils.skip_init(nn.Linear, features.shape[1], outputs, device=features.device)
    for parameter in linear.parameters():
        nn.init.zeros_(parameter)
    return linear


def _summed_loss(logits: Tensor, targets: Tensor) -> Tensor:
    if targets.ndim == 1:
        return F.cross_entropy(logits, targets, reduction="sum")
    return F.binary_cross_entropy_with_logits(logits, targets.float(), reduction="sum")


def _minimise(
    linear: nn.Linear, features: Tensor, targets: Tensor, decay: float, pulls_bias: bool = False
) -> None:
    """Go on from the layer's weights. `pulls_bias` keeps that of a class without samples finite."""
    optimizer = torch.optim.LBFGS(
        linear.parameters(), max_iter=100, history_size=10, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimizer.zero_grad()
        value = _summed_loss(linear(features), targets) / len(features)
        value = value + decay / 2 * linear.weight.square().sum()
        if pulls_bias:
            value = value + 0.05 * linear.bias.square().sum() / len(features)
        value.backward()
        return value.detach()

    optimizer.step(loss)


def _on_raw_features(linear: nn.Linear, mean: Tensor, scale: Tensor) -> nn.Linear:
    linear.requires_grad_(False)
    linear.weight.div_(scale)
    linear.bias.sub_(linear.weight @ mean)
    return linear
