import json
import shutil
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from safetensors.torch import load_file
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader

from lightning_tricks import Run, compare
from lightning_tricks.analysis.selection import gain_of_choosing, paired_interval
from lightning_tricks.callbacks import EMA, SWAG, AverageHistory
from lightning_tricks.core.metrics import direction
from lightning_tricks.deploy.engines.onnx_runtime import onnx_session
from tests.cli.recipes import flags
from tests.helpers import make_trainer
from tests.runs import tiny


class Line(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(8, 1)

    def training_step(self, batch):
        return (self.net(batch["x"])[:, 0] - batch["y"]).square().mean()

    def validation_step(self, batch):
        self.log("val_mse", self.training_step(batch), batch_size=len(batch["y"]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.15)


def samples(count, seed, batch_size=4):
    rng = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 8, generator=rng)
    y = x.sum(1) + torch.randn(count, generator=rng)
    return DataLoader([{"x": a, "y": b} for a, b in zip(x, y, strict=True)], batch_size)


def trained(callbacks, folder="run", seed=0):
    trainer = make_trainer(
        max_epochs=4, callbacks=callbacks, default_root_dir=folder, enable_checkpointing=True
    )
    trainer.fit(Line(), samples(200, seed))
    return Run.open(folder, model=Line())


def error(model, loader):
    return float(model.training_step(next(iter(DataLoader(loader.dataset, 10**6)))).detach())


def test_rows_are_the_modules_own_metric_and_a_clear_gain_is_settled():
    run = trained([SWAG(1), EMA(0.95), AverageHistory()])
    val = samples(600, 1, 64)
    table = compare(run, val)
    assert {"raw", "SWAG(start=1), samples", "EMA(decay=0.97, warmup=False)"} < table.rows.keys()
    for name, metrics in table.rows.items():
        with run.using(name):
            assert metrics["val_mse"] == pytest.approx(error(run.model, val), rel=1e-5)
    assert table.best == min(table.rows, key=lambda name: table.rows[name]["val_mse"])
    assert table.verdict.is_settled
    with run.using("raw"):
        raw = error(run.model, fresh := samples(20_000, 2))
    with run.using(table.best):
        assert table.verdict.gain.low < error(run.model, fresh) - raw < table.verdict.gain.high
    assert "too few" in str(compare(run, samples(8, 1)))


def test_the_history_rebuilds_any_average_by_name():
    run = trained([EMA(0.98, warmup=False), AverageHistory()])
    served = run.model.net.weight.clone()
    with run.using("raw"):
        distance = (run.model.net.weight - served).norm()
    with run.using("EMA(decay=0.98)"):
        assert (run.model.net.weight - served).norm() < 0.05 * distance


def test_a_soup_is_the_mean_of_the_weights_and_a_greedy_one_leaves_out_a_bad_run():
    runs = [trained([], f"run{seed}", seed) for seed in range(3)]
    tiny.tampered(
        lambda saved: saved["state_dict"]["net.weight"].neg_(), "bad.ckpt", runs[2].checkpoint.path
    )
    runs[2] = Run.open("bad.ckpt", model=Line())
    weights = [run.model.net.weight.detach().clone() for run in runs]
    table = compare(runs, samples(400, 9, 64))
    for name, expected in {
        "uniform soup": sum(weights) / 3,
        "greedy soup": sum(weights[:2]) / 2,
    }.items():
        with runs[0].using(name):
            torch.testing.assert_close(runs[0].model.net.weight.detach(), expected)
    # For a linear model, averaging outputs is averaging weights.
    assert table.rows["ensemble of the runs"] == pytest.approx(table.rows["uniform soup"])
    assert table.best == "greedy soup"


def test_a_choice_among_equals_gains_nothing_on_held_out_folds():
    noise = torch.randn(400, 20, 100, generator=torch.Generator().manual_seed(0))
    gains = [gain_of_choosing(units, units[0], 1) for units in noise]
    assert noise.mean(2).amax(1).mean() > 0.15
    assert abs(sum(gain.mean for gain in gains) / len(gains)) < 0.03
    assert sum(gain.low > 0 for gain in gains) / len(gains) <= 0.04


def test_intervals_agree_with_scipy_and_few_samples_never_give_certainty():
    first, second = torch.randn(2, 12)
    expected = stats.ttest_rel(first, second).confidence_interval()
    assert paired_interval(first, second)[1:] == pytest.approx(tuple(expected), abs=1e-5)
    assert paired_interval(torch.ones(8), torch.ones(8), binary=True).high > 0.15


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("val_mape", "min"),
        ("val/mAP", "max"),
        ("val_auroc", "max"),
        ("valLoss", "min"),
        ("dice_loss", "min"),
        ("score", None),
    ],
)
def test_a_direction_comes_from_whole_words(name, expected):
    assert direction(name) == expected


def test_every_row_can_be_deployed():
    tiny.fit(
        "-c tricks/snapshots --trainer.callbacks.cycles 2 "
        "-c tricks/swag --trainer.callbacks.start 0",
        epochs=3,
    )
    tiny.fit(f"--seed_everything 1 --model.weights {tiny.LAST}", epochs=1)
    tiny.run(f"compare {tiny.RUN} {tiny.RUN.with_name('version_1')} --soup")
    shutil.move("runs", "moved")
    folder = Path("moved/tiny/version_0")
    rows = json.loads((folder / "compare.json").read_text())["rows"]
    assert len(rows) == 9
    images, labels = map(torch.cat, zip(*Run.open(folder).data.val_dataloader(), strict=True))
    for row in rows:
        loss = tiny.validated(f"--ckpt_path {folder} --use", row["name"])["val/loss"]
        # These two are fitted to the validation images, and so were scored fold by fold.
        is_fitted = row["name"].endswith(("weighted", "greedy soup"))
        assert loss == pytest.approx(row["nll"], rel=0.1 if is_fitted else 1e-5), row["name"]
        if row["name"].endswith(("weighted", "runs")):
            tiny.run(f"export --ckpt_path {folder} --output m.onnx --use", row["name"])
            (logits,) = onnx_session("m.onnx").run(None, {"images": images.numpy()})
            assert float(
                nn.functional.cross_entropy(torch.from_numpy(logits), labels)
            ) == pytest.approx(loss, rel=1e-4)
    tiny.run(f"export --ckpt_path {folder} --output m.safetensors --use SnapshotEnsemble")
    assert {"weights", "members.1.head.weight"} < load_file("m.safetensors").keys()


@pytest.mark.parametrize("task", ["adanet", "gan", "detector"])
def test_each_task_is_compared_by_its_own_metric(task):
    tiny.run("fit", *flags(task, "-c tricks/snapshots --trainer.callbacks.cycles 2"))
    (folder,) = Path("runs").glob("*/*")
    run = Run.open(folder)
    table = compare(run)
    assert table.metric == run.model.monitor
    assert table.rows[run.served][table.metric] == pytest.approx(
        tiny.summary(folder)[table.metric], rel=1e-4
    )
    assert ("SnapshotEnsemble" in table.rows) == (task != "gan")
    if task == "detector":
        tiny.run(f"predict --ckpt_path {folder} --input set/val --use SnapshotEnsemble")
        tiny.run(f"export --ckpt_path {folder} --output m.onnx --use SnapshotEnsemble")
        assert onnx_session("m.onnx").get_modelmeta().custom_metadata_map["members"] == "2"
