import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from torch import nn

from lightning_tricks.callbacks import EMA, SWA, SideBySide
from tests.callbacks import toys
from tests.callbacks.toys import Toy, X, Y
from tests.helpers import make_trainer


class Scoring(Toy):
    """Logs in every way that Lightning offers, and draws random numbers in both loops."""

    def __init__(self):
        super().__init__(nn.BatchNorm1d)
        self.net.append(nn.Dropout(0.2))
        self.errors = nn.ModuleList(torchmetrics.MeanAbsoluteError() for _ in range(2))
        self.kept, self.validations = [], 0

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        loss = self.loss(batch) + torch.rand(()) / 10
        self.errors[dataloader_idx].update(self.net(batch[0]), batch[1])
        self.log("loss", loss, on_step=True, sync_dist=True)
        self.log_dict({"worst": loss}, reduce_fx="max", sync_dist=True)
        self.log("mae", self.errors[dataloader_idx])
        self.kept.append(loss)

    def on_validation_epoch_end(self):
        self.validations += 1
        self.log("median", torch.stack(self.kept).median(), sync_dist=True)
        self.log("sum", sum(self.kept), reduce_fx="sum", batch_size=3, sync_dist=True)
        self.kept.clear()
        if "worst/dataloader_idx_1" in (shown := self.trainer.callback_metrics):
            self.log("double", 2 * shown["worst/dataloader_idx_1"], sync_dist=True)


class Scores(pl.Callback):
    def __init__(self):
        self.rows = []

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.rows.append({key: float(value) for key, value in trainer.callback_metrics.items()})


def scores(callbacks, loaders, **options):
    module, seen, recorder = Scoring(), Scores(), toys.Recorder()
    data = [toys.loader(list(zip(X[:n], Y[:n], strict=True))) for n in (20, 32)[:loaders]]
    trainer = make_trainer(callbacks=[recorder, *callbacks, seen], max_epochs=3, **options)
    trainer.fit(module, toys.loader(shuffle=True), data)
    assert "log" not in vars(module)
    return seen.rows, (recorder.batches, module.validations, torch.get_rng_state())


def check_against_separate_runs(loaders=2, **options):
    together, trace = scores([SideBySide(), SWA(1), EMA(0.5)], loaders, **options)
    alone = {"raw": [], "SWA(start=1)": [SWA(1)], "EMA(decay=0.5)": [EMA(0.5)]}
    for label, callbacks in alone.items():
        rows, expected_trace = scores(callbacks, loaders, **options)
        torch.testing.assert_close(trace, expected_trace, rtol=0, atol=0)
        for row, expected in zip(together, rows, strict=True):
            names = [name for name in expected if "train" not in name and "_epoch" not in name]
            assert len(names) >= 4
            for name in names:
                assert row[f"{name}/{label}"] == pytest.approx(expected[name], rel=1e-5), name
                assert row[name] == pytest.approx(row[f"{name}/EMA(decay=0.5)"])


@pytest.mark.parametrize("loaders", [1, 2])
@pytest.mark.parametrize(
    "options", [{}, {"val_check_interval": 3, "limit_val_batches": 2, "num_sanity_val_steps": 1}]
)
def test_each_score_is_that_of_a_run_with_only_those_weights(loaders, options):
    check_against_separate_runs(loaders, **options)


@pytest.mark.parametrize("loaders", [1, 2])
def test_the_raw_scores_go_on_when_the_only_average_begins(loaders):
    together, _ = scores([SideBySide(), SWA(1)], loaders)
    for label, callbacks in {"raw": [], "SWA(start=1)": [SWA(1)]}.items():
        for row, expected in zip(together, scores(callbacks, loaders)[0], strict=True):
            names = [name for name in expected if "train" not in name and "_epoch" not in name]
            assert {"median", "sum"} < set(names)
            for name in names:
                assert row[f"{name}/{label}"] == pytest.approx(expected[name], rel=1e-5), name


def test_the_scores_reach_loggers_and_can_be_monitored():
    stopper = pl.callbacks.EarlyStopping("val_loss/raw")
    logger = pl.loggers.CSVLogger("logs")
    toys.fit([stopper, SWA(2), SideBySide()], val=True, logger=logger)
    with open(logger.experiment.metrics_file_path) as file:  # noqa: PTH123
        assert {"val_loss/raw", "val_loss/SWA(start=2)"} < set(file.readline().strip().split(","))
