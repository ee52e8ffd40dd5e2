from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from lightning_tricks.callbacks import LearningCurves
from lightning_tricks.reporting.metric_history import MAX_WINDOWS, MetricHistory
from tests.callbacks import toys
from tests.fixtures import FOLDERS
from tests.helpers import make_trainer


class Logging(toys.Toy):
    """Logs the number of the step, so that each curve is known."""

    def training_step(self, batch, batch_idx):
        step = torch.tensor(self.global_step + 1.0)
        self.log("loss", step, prog_bar=True)
        self.log("train_acc", step, on_step=True, on_epoch=True)
        self.log("error", step, on_step=False, on_epoch=True)
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        for name in "val_loss", "valid/acc", "error", "val_loss/EMA(decay=0.999)":
            self.log(name, -float(self.global_step))

    def on_train_epoch_end(self):
        self.log("late", float(self.current_epoch))


class LateVariant(pl.Callback):
    def on_validation_end(self, trainer, module):
        trainer.callback_metrics["val_loss/raw"] = torch.tensor(7.0)


def drawn(callback):
    axes = callback.figure().axes
    panels = {
        ax.get_title(): {line.get_label(): line.get_xydata().tolist() for line in ax.lines}
        for ax in axes
    }
    return axes[0].get_xlabel(), panels


@pytest.mark.parametrize("bar", [False, True])
def test_curves_are_paired_by_metric(bar):
    callbacks = [curves := LearningCurves(), LateVariant()]
    if bar:
        callbacks.insert(0, pl.callbacks.TQDMProgressBar())
    options = {"max_epochs": 3, "num_sanity_val_steps": 1, "enable_progress_bar": bar}
    toys.fit(callbacks, Logging(), val=True, **options)
    train = [[1, 2.5], [2, 6.5], [3, 10.5]]
    val = [[1, -4], [2, -8], [3, -12]]
    variants = {"val, EMA(decay=0.999)": val, "val, raw": [[1, 7], [2, 7], [3, 7]]}
    assert drawn(curves) == (
        "epoch",
        {
            "loss": {"train": train, "val": val} | variants,
            "acc": {"train": train, "val": val},
            "error": {"train": train, "val": val},
            "peak": {"val": [[1, -2], [2, -1], [3, 0]]},
            "late": {"train": [[1, 0], [2, 1], [3, 2]]},
        },
    )


def test_a_short_run_is_drawn_by_step():
    toys.fit([curves := LearningCurves()], Logging(), val=True, max_epochs=1, val_check_interval=2)
    unit, panels = drawn(curves)
    assert unit == "step"
    assert panels["loss"]["train"] == panels["acc"]["train"] == [[n, n] for n in (1, 2, 3, 4)]
    assert panels["loss"]["val"] == [[2, -2], [4, -4]]
    assert panels["error"]["train"] == [[4, 2.5]]


def test_a_long_epoch_is_averaged_in_windows():
    record = MetricHistory()
    for step in range(5000):
        record.add_batch("loss", 1, step, 2.0 * step)
    steps, values = record.curves()[1]["loss"]
    assert MAX_WINDOWS / 2 <= len(steps) <= MAX_WINDOWS
    assert values == [2 * step for step in steps]


def test_more_steps_add_no_reads_from_the_device(monkeypatch):
    def reads(callbacks, steps):
        lists = []
        tolist = torch.Tensor.tolist
        with monkeypatch.context() as patch, profile(activities=[ProfilerActivity.CPU]) as trace:
            patch.setattr(torch.Tensor, "tolist", lambda x: lists.append(x) or tolist(x))
            trainer = make_trainer(callbacks=callbacks, max_epochs=1)
            trainer.fit(Logging(), toys.loader([(toys.X[0], toys.Y[0])] * 8 * steps))
        return len(lists) + sum(event.name == "aten::item" for event in trace.events())

    added = [reads([LearningCurves()], steps) - reads([], steps) for steps in (3, 12)]
    assert added[0] == added[1]


def test_a_released_state_is_drawn_without_any_training():
    states = torch.load(FOLDERS[0] / "classifier.ckpt")["callbacks"]
    curves = LearningCurves()
    curves.load_state_dict(states["LearningCurves"])
    trainer = make_trainer()
    curves.on_fit_start(trainer, toys.Toy())
    curves.on_train_end(trainer, toys.Toy())
    assert Path("figures/learning_curves.png").exists()
    unit, panels = drawn(curves)
    assert (unit, list(panels["loss"])) == ("epoch", ["train", "val"])
