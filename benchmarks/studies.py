"""How long a study of a small model takes, beside a loop that trains each variant by itself."""

import tempfile
import time
import warnings
from typing import Any

from lightning import Trainer, seed_everything

from examples.tabular.project import Diabetes, Regressor
from lightning_tricks import ablate
from lightning_tricks.callbacks import EMA, SWA
from lightning_tricks.callbacks.rehearsal import quiet_lightning
from lightning_tricks.reporting.tables import markdown_table

SEEDS = 8


def train(seed: int, callbacks: list[Any], **settings: Any) -> None:
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    quiet["enable_model_summary"] = False
    trainer = Trainer(accelerator="cpu", max_epochs=60, callbacks=callbacks, **quiet)
    trainer.fit(Regressor(**settings), Diabetes())


def averages() -> dict[str, Any]:
    return {"fast": EMA(0.9), "slow": EMA(0.98), "swa": SWA(0.5)}


def timed(variants: dict[str, Any], workers: int) -> float:
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        ablate(train, variants, seeds=SEEDS, workers=workers, folder=folder, verbose=False)
    return time.perf_counter() - started


def timed_loop() -> float:
    started = time.perf_counter()
    for seed in range(SEEDS):
        for callbacks in [], *([average] for average in averages().values()):
            seed_everything(seed, verbose=False)
            train(seed, callbacks)
    return time.perf_counter() - started


def main() -> None:
    warnings.simplefilter("ignore")
    settings = {"slow": {"lr": 0.003}, "wide": {"width": 96}}
    with quiet_lightning():
        train(0, [])
        pairs = {
            "three averages: a plain loop, then ablate": (timed_loop(), timed(averages(), 1)),
            "two settings: one worker, then two": (timed(settings, 1), timed(settings, 2)),
        }
    rows = [[name, f"{a:.1f} s", f"{b:.1f} s", f"{a / b:.2f}x"] for name, (a, b) in pairs.items()]
    print(markdown_table([[f"{SEEDS} seeds", "before", "after", "ratio"], *rows]))


if __name__ == "__main__":
    main()
