import csv
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

from lightning_tricks.analysis import top_singular_values
from lightning_tricks.callbacks import OrthogonalRegularization, SpectralMonitor
from lightning_tricks.callbacks.monitors import spectral_monitor
from lightning_tricks.losses import orthogonal_gradient, orthogonal_penalty
from tests.callbacks import toys


def test_the_gradient_of_the_worked_example():
    weight = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    assert orthogonal_gradient(weight).tolist() == [[132, 176], [44, 88]]


@pytest.mark.parametrize("shape", [(3, 7), (40, 3), (4, 2, 3, 3), (1, 5)])
def test_the_gradient_is_autograds(shape):
    weight = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    (expected,) = torch.autograd.grad(orthogonal_penalty(weight), weight)
    torch.testing.assert_close(orthogonal_gradient(weight.detach()), expected)


class Penalised(toys.Toy):
    def loss(self, batch):
        return super().loss(batch) + 0.3 * sum(
            orthogonal_penalty(self.net[i].weight) for i in (0, 3)
        )


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("accumulated", [1, 2])
def test_training_equals_that_with_the_penalty_in_the_loss(fused, scaled, accumulated):
    def weights(module, *callbacks):
        plugins = toys.with_scaler() if scaled else None
        module = module(optimizer=partial(toys.SGD, fused=fused))
        options = {"plugins": plugins, "accumulate_grad_batches": accumulated}
        return toys.weights(toys.fit(callbacks, module, **options).module)

    actual, tolerance = weights(toys.Toy, OrthogonalRegularization(0.3)), 2e-3 if scaled else 1e-6
    torch.testing.assert_close(actual, weights(Penalised), atol=tolerance, rtol=0)
    assert (actual["net.0.weight"] - weights(toys.Toy)["net.0.weight"]).abs().max() > 0.05


def test_only_the_chosen_filters_are_covered_by_their_output_units():
    module = toys.Toy()
    module.extra = nn.ModuleList([nn.Embedding(3, 4), nn.ConvTranspose2d(2, 3, 2), nn.Linear(3, 3)])
    callback = OrthogonalRegularization(1.0, part="extra", exclude="extra.2")
    for parameter in module.parameters():
        parameter.grad = torch.zeros_like(parameter)
    callback.on_fit_start(None, module)
    callback.on_before_optimizer_step(toys.make_trainer(), module, toys.SGD(module.parameters()))
    assert [name for name, p in module.named_parameters() if p.grad.any()] == ["extra.1.weight"]
    weight = module.extra[1].weight
    (expected,) = torch.autograd.grad(orthogonal_penalty(weight.transpose(0, 1)), weight)
    torch.testing.assert_close(weight.grad, expected)


@pytest.mark.parametrize("shape", [(8, 3, 3, 3), (50, 4), (1, 6)])
def test_singular_values_are_those_of_the_svd(shape):
    weight = torch.randn(shape)
    torch.testing.assert_close(
        top_singular_values(weight), torch.linalg.svdvals(weight.flatten(1))[:3]
    )
    assert top_singular_values(weight * torch.nan).isnan().all()


def test_the_monitor_logs_raw_spectra_and_embedding_norms_without_touching_training():
    def fit(*callbacks, **options):
        module = toys.Toy(wrap=nn.utils.parametrizations.spectral_norm)
        module.table = nn.Embedding(5, 3)
        return toys.fit(callbacks, module, **options).module

    module = fit(SpectralMonitor(5), logger=pl.loggers.CSVLogger("."))
    torch.testing.assert_close(module.state_dict(), fit().state_dict(), rtol=0, atol=0)
    with Path("lightning_logs/version_0/metrics.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["sigma0/net.0"]]
    assert [row["step"] for row in rows] == ["0", "4", "9", "14", "15"]
    raw = module.net[0].parametrizations.weight.original
    logged = [float(rows[-1][f"sigma{rank}/net.0"]) for rank in range(3)]
    assert logged == pytest.approx(torch.linalg.svdvals(raw)[:3].tolist(), rel=1e-4)
    longest = module.table.weight.norm(dim=1).max().item()
    assert float(rows[-1]["embedding_norm/table/max"]) == pytest.approx(longest)
    assert Path("lightning_logs/version_0/figures/singular_values.png").exists()


def test_a_long_history_is_thinned_and_keeps_its_ends(monkeypatch):
    monkeypatch.setattr(spectral_monitor, "MAX_RECORDS", 5)
    toys.fit([monitor := SpectralMonitor(1)])
    steps = list(monitor.history)
    assert (len(steps), steps[0], steps[-1]) == (5, 0, 16)
