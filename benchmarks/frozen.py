"""What `freeze` costs in quality: `python -m benchmarks.frozen CHECKPOINT...`.

Each checkpoint is scored on its validation split, as it is in fp32 and then frozen.
"""

import logging
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from lightning.pytorch import Trainer

from lightning_tricks.analysis.extractors import load_extractor
from lightning_tricks.analysis.generator_scores import GeneratorScores
from lightning_tricks.deploy import freeze
from lightning_tricks.experiments.sample import SavedGenerator
from lightning_tricks.reporting.tables import markdown_table
from lightning_tricks.runs.run import Run
from lightning_tricks.tasks import GAN


def scores(run: Run) -> Iterator[float]:
    model, loader = run.model, run.data.val_dataloader()
    trainer = Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    yield trainer.validate(model, loader, verbose=False)[0][model.monitor]
    model.network = freeze(model.network, next(iter(loader))[0], calls=0)
    yield trainer.validate(model, loader, verbose=False)[0][model.monitor]


def distances(saved: SavedGenerator) -> Iterator[float]:
    collected = GeneratorScores(load_extractor(saved.model.extractor).to(saved.device))
    with saved.sampler.standing(None):
        yield saved.score(collected, saved.sampler, None).by_name["frechet"]
    # Only the frozen network is to run in half precision, so score it outside the context.
    with saved.frozen(None, 0) as frozen:
        pass
    yield saved.score(collected, frozen, None).by_name["frechet"]


if __name__ == "__main__":
    logging.disable()
    warnings.simplefilter("ignore")
    rows = [["network", "metric", "original", "frozen"]]
    for path in map(Path, sys.argv[1:]):
        run = Run.open(path)
        names = [type(next(run.model.children())).__name__, run.model.monitor]
        values = distances(SavedGenerator(path)) if isinstance(run.model, GAN) else scores(run)
        rows.append([*names, *(f"{value:.4f}" for value in values)])
    print(markdown_table(rows))
