import re
import warnings
from types import SimpleNamespace

import pytest
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import TQDMProgressBar

from lightning_tricks.callbacks import ExactResume
from lightning_tricks.cli import main
from lightning_tricks.runs import run_bar
from lightning_tricks.runs.run_bar import RunBar
from tests.callbacks import toys
from tests.helpers import make_trainer

BATCHES = 4


class MinuteSteps(Callback):
    """Stands in for the clock. Each step takes a minute."""

    now = 0.0

    def on_train_batch_start(self, *_):
        self.now += 60


@pytest.fixture
def fit(monkeypatch, capsys):
    def lines(*callbacks, ckpt_path=None, **options):
        clock = MinuteSteps()
        monkeypatch.setattr(run_bar, "time", SimpleNamespace(monotonic=lambda: clock.now))
        trainer = make_trainer(
            callbacks=[clock, RunBar(), *callbacks],
            enable_progress_bar=True,
            limit_train_batches=BATCHES,
            **options,
        )
        trainer.fit(toys.Toy(), toys.loader(), ckpt_path=ckpt_path)
        return capsys.readouterr().out.splitlines()

    return lines


def test_the_time_left_is_that_of_the_whole_run(fit):
    lines = fit(max_epochs=2)
    assert lines[1].startswith("25% 06:00 left, epoch 1/2")
    assert lines[5].startswith("75% 02:00 left, epoch 2/2")
    assert lines[-1].startswith("100% in 08:00, epoch 2/2")


def test_a_run_by_steps_counts_steps_also_after_a_resume(fit):
    fit(ExactResume(), toys.every_step(), max_epochs=-1, max_steps=10, enable_checkpointing=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        lines = fit(ExactResume(), max_epochs=-1, max_steps=10, ckpt_path="steps/step=5.ckpt")
    assert lines[1].startswith("70% 03:00 left, step 7/10")
    assert lines[-1].startswith("100% in 05:00, step 10/10")
    assert not [each for each in caught if "unreliable" in str(each.message)]


def test_a_terminal_gets_one_bar_that_is_redrawn(fit, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    drawn = re.sub(r"\x1b\[[?\d;]*\w", "", "\n".join(fit(max_epochs=2)))
    assert re.search(r"━.* 25% 06:00 left", drawn)
    assert re.search(r"━{20} 100% in 08:00", drawn)


@pytest.mark.parametrize(
    ("flag", "shown"),
    [
        ("--seed_everything=0", True),
        ("--trainer.enable_progress_bar=false", False),
        (f"--trainer.callbacks={TQDMProgressBar.__name__}", False),
    ],
)
def test_the_command_shows_it_unless_told_otherwise(flag, shown, capsys):
    short = "--trainer.max_epochs=1 --trainer.limit_train_batches=1 --trainer.limit_val_batches=0"
    main(["fit", "--config=nf_resnet/digits", *short.split(), flag])
    assert ("100% in " in capsys.readouterr().out) == shown
