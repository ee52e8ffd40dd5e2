"""Also a run on two ranks: `python -m tests.tasks.test_calibration FOLDER`."""

import os
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import LightningDataModule
from lightning.pytorch.callbacks import ModelCheckpoint
from sklearn.metrics import f1_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_tricks import Run, compare
from lightning_tricks.analysis.calibration import THRESHOLDS, fit_temperature
from lightning_tricks.callbacks import EMA, SWA, SideBySide
from lightning_tricks.tasks import Classifier, MultiLabelClassifier
from tests.helpers import make_trainer, run_on_two_ranks


def loader(seed, count=61, multi_label=False):
    generator = torch.Generator().manual_seed(seed)
    points = torch.randn(count, 4, generator=generator)
    noisy = points[:, :3] + 0.5 * torch.randn(count, 3, generator=generator)
    labels = (noisy > 1).float() if multi_label else noisy.argmax(1)
    return DataLoader(TensorDataset(points, labels), 16)


def new_model(task=Classifier, **options):
    network = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))
    return task(network, partial(torch.optim.SGD, lr=0.1), **options)


def fit(validation=None, path="last.ckpt", resumed=None, **options):
    model = new_model()
    trainer = make_trainer(**{"max_epochs": 3} | options)
    trainer.fit(model, loader(0), validation or loader(1), ckpt_path=resumed)
    trainer.save_checkpoint(path)
    return model


def opened(path="last.ckpt"):
    return Run.open(path, new_model(), loader(0))


@torch.no_grad()
def answers(model, data):
    points, labels = data.dataset.tensors
    return model.eval()(points), labels


def assert_fits_its_weights(model):
    calibration = model.fitted_calibration()
    expected = fit_temperature(*answers(model, loader(1)))
    assert calibration.temperature == pytest.approx(expected, rel=2e-3)
    assert calibration.images == 61


@pytest.mark.parametrize(
    "tricks",
    [list, lambda: [EMA(0.9)], lambda: [SWA(0.3)], lambda: [SideBySide(), EMA(0.5), SWA(0.3)]],
)
def test_each_checkpoint_has_the_temperature_of_the_weights_that_it_serves(tricks):
    each = ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    slim = ModelCheckpoint(".", "slim", "val/loss", mode="max", save_weights_only=True)
    options = {"enable_checkpointing": True, "num_sanity_val_steps": 2}
    assert_fits_its_weights(fit(callbacks=[*tricks(), each, slim], **options))
    for name in "epoch=0", "epoch=1", "epoch=2", "slim", "last":
        assert_fits_its_weights(opened(f"{name}.ckpt").model)


def test_other_weights_get_no_stale_temperature():
    fit(callbacks=[EMA(0.9)])
    run = opened()
    with run.using("raw"):
        assert run.model.fitted_calibration() is None
    assert_fits_its_weights(run.model)
    run.model.network[2].bias.data += 0.1
    assert run.model.fitted_calibration() is None


@pytest.mark.parametrize(
    "options",
    [{"max_steps": 6}, {"check_val_every_n_epoch": 4, "num_sanity_val_steps": 2}],
    ids=["steps after the validation", "only a sanity check"],
)
def test_weights_that_were_not_validated_have_none(options):
    assert fit(**options).fitted_calibration() is None
    assert "calibration" not in torch.load("last.ckpt")


def test_the_first_loader_decides_as_far_as_it_is_scored():
    assert_fits_its_weights(fit([loader(1), loader(2)]))
    assert fit(limit_val_batches=2).fitted_calibration().images == 32


def test_a_resumed_run_fits_anew_and_a_new_run_inherits_nothing():
    first = fit(path="first.ckpt", max_epochs=1).fitted_calibration()
    assert fit(resumed="first.ckpt", max_epochs=1).fitted_calibration() == first
    assert_fits_its_weights(fit(resumed="first.ckpt"))
    assert new_model(weights="first.ckpt").fitted_calibration() is None


def test_only_test_scores_apply_it_and_scoring_never_changes_it():
    model = fit()
    calibration = model.fitted_calibration()
    logits, labels = answers(model, loader(2))
    plain = F.cross_entropy(logits, labels).item()
    tempered = F.cross_entropy(logits / calibration.temperature, labels).item()
    assert abs(plain - tempered) > 0.01
    (validated,) = make_trainer().validate(model, loader(2), verbose=False)
    (tested,) = make_trainer().test(model, loader(2), verbose=False)
    assert validated["val/loss"] == pytest.approx(plain)
    assert tested["test/loss"] == pytest.approx(tempered)
    assert tested["test/uncalibrated_loss"] == pytest.approx(plain)
    assert tested["test/uncalibrated_ece"] == pytest.approx(validated["val/ece"])
    assert tested["test/ece"] != pytest.approx(validated["val/ece"])
    assert model.fitted_calibration() == calibration


def test_compare_gives_no_row_a_temperature():
    fit(callbacks=[EMA(0.9)])
    run = opened()
    data = LightningDataModule.from_datasets(loader(0).dataset, None, loader(2).dataset, None, 16)
    rows = compare(run, data, metric="test/loss").rows
    plain = F.cross_entropy(*answers(run.model, loader(2))).item()
    assert rows[run.served]["test/loss"] == pytest.approx(plain)


def test_several_labels_get_the_nearest_threshold_that_is_as_good_as_the_best():
    model = new_model(MultiLabelClassifier)
    data = [loader(seed, multi_label=True) for seed in range(3)]
    make_trainer(max_epochs=3).fit(model, data[0], data[1])
    threshold = model.fitted_calibration().threshold

    def f1(split, value):
        logits, targets = answers(model, data[split])
        return f1_score(targets, logits.sigmoid() >= value, average="micro")

    best = max(f1(1, value) for value in THRESHOLDS)
    error = (best * (1 - best) / answers(model, data[1])[1].sum()) ** 0.5
    good = [value for value in THRESHOLDS if f1(1, value) >= best - error]
    assert threshold == min(good, key=lambda value: abs(value - 0.5))
    (tested,) = make_trainer().test(model, data[2], verbose=False)
    assert tested["test/micro_f1"] == pytest.approx(f1(2, threshold))
    assert tested["test/uncalibrated_micro_f1"] == pytest.approx(f1(2, 0.5))


@pytest.mark.parametrize(
    "damage",
    [
        *({"temperature": value} for value in (0, -1.0, float("nan"), 1e9, "2", True, None)),
        {"temperature": torch.ones(2)},
        {"images": -1},
        {"weights": ["a"]},
    ],
    ids=str,
)
def test_a_damaged_calibration_is_refused(damage):
    fit(max_epochs=1)
    checkpoint = torch.load("last.ckpt")
    checkpoint["calibration"] |= damage
    torch.save(checkpoint, "last.ckpt")
    with pytest.raises(ValueError, match="The stored"):
        opened()


def test_two_ranks_fit_on_each_image_once(tmp_path):
    run_on_two_ranks(__name__, tmp_path)
    assert_fits_its_weights(opened().model)


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    trained = fit(devices=2, callbacks=[EMA(0.9)])
    (scores,) = make_trainer(devices=2).test(trained, loader(2), verbose=False)
    assert scores["test/loss"] != scores["test/uncalibrated_loss"]
