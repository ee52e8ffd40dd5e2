"""One progress bar for a whole fit, with the time that is left."""

import time
from datetime import timedelta
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from lightning_tricks.callbacks.progress import epochs_done, has_length, own_share_of_run

REDRAW_SECONDS = 0.1
#: Where the output is a file or a pipe, a line is written this often.
LINE_SECONDS = 30.0


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds))).removeprefix("0:")


class RunBar(ProgressBar):
    """Follows the nearest limit of the run: epochs, steps or time. Validation counts as time."""

    def __init__(self) -> None:
        super().__init__()
        self._is_enabled = True
        self._is_running = False
        self._bar: Progress | None = None

    def disable(self) -> None:
        self._is_enabled = False

    def enable(self) -> None:
        self._is_enabled = True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._is_enabled:
            return
        self._is_running = True
        self._started = time.monotonic()
        self._shown = self._started
        self._share = 0.0
        self._epoch = trainer.current_epoch + 1
        self._first: tuple[float, float] | None = None
        console = Console()
        if console.is_terminal:
            text = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True))
            # A thread that draws could hold a lock as the loader forks its workers.
            self._bar = Progress(BarColumn(20), text, console=console, auto_refresh=False)
            self._task = self._bar.add_task("", total=1 if has_length(trainer) else None)
            self._bar.start()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if not self._is_running:
            return
        self._epoch = trainer.current_epoch + 1
        self._share = min(1.0, own_share_of_run(trainer, epochs_done(trainer, batch_idx + 1)))
        # The pace is taken after the first step, which starts workers and may compile.
        if self._first is None:
            self._first = time.monotonic(), self._share
        self._show_if_due()

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        if self._is_running:
            self._show_if_due("validating")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._finish()

    def on_exception(self, *_: Any) -> None:
        self._finish()

    def _finish(self) -> None:
        if not self._is_running:
            return
        self._is_running = False
        self._show(self._text(self._elapsed()))
        if self._bar:
            self._bar.stop()
            self._bar = None

    def _show_if_due(self, activity: str | None = None) -> None:
        now = time.monotonic()
        if now - self._shown >= (REDRAW_SECONDS if self._bar else LINE_SECONDS):
            self._shown = now
            self._show(self._text(self._time_left(now) or self._elapsed(), activity))

    def _show(self, text: str) -> None:
        if self._bar:
            self._bar.update(self._task, completed=self._share, description=text, refresh=True)
        else:
            print(text, flush=True)

    def _elapsed(self) -> str:
        return f"in {_clock(time.monotonic() - self._started)}"

    def _time_left(self, now: float) -> str | None:
        since, share_then = self._first or (now, self._share)
        if self._share <= share_then:
            return None
        pace = (now - since) / (self._share - share_then)
        return f"{_clock(pace * (1 - self._share))} left"

    def _text(self, timing: str, activity: str | None = None) -> str:
        trainer = self.trainer
        share = f"{self._share:.0%} " if has_length(trainer) else ""
        if trainer.max_steps > 0:
            position = f"step {trainer.global_step}/{trainer.max_steps}"
        elif (trainer.max_epochs or 0) > 0:
            position = f"epoch {self._epoch}/{trainer.max_epochs}"
        else:
            position = f"epoch {self._epoch}"
        values = [f"{name} {value:.4g}" for name, value in trainer.progress_bar_metrics.items()]
        return ", ".join(filter(None, [f"{share}{timing}", position, activity, *values]))
