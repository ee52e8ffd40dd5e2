"""Going on without the scores for which a GAN has too few real images."""

from collections.abc import Sized
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn

from lightning_tricks.analysis.score_limits import why_withheld, withheld_scores
from lightning_tricks.core.namespaces import has_class


def validation_images(trainer: Trainer) -> int | None:
    """Return how many images a validation will score, if the first loader tells."""
    if trainer.val_dataloaders is None:
        # Lightning would wait for the first epoch that validates, which may come after hours.
        trainer.validating = True
        trainer.fit_loop.epoch_loop.val_loop.setup_data()
        trainer.training = True
    loader: Any = trainer.val_dataloaders
    if isinstance(loader, dict):
        loader = list(loader.values())
    if isinstance(loader, list | tuple) and loader:
        loader = loader[0]
    dataset = getattr(loader, "dataset", None)
    # Without a batch sampler, each item of the dataset is a whole batch.
    batch_size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    if not (isinstance(dataset, Sized) and batch_size and trainer.num_val_batches):
        return None
    return int(min(len(dataset), trainer.num_val_batches[0] * batch_size * trainer.world_size))


class Withholding:
    """Says once which scores a run goes without, and pauses the checkpoints that rank by them."""

    def __init__(self) -> None:
        self._told: list[str] = []
        self._paused: dict[Any, int] = {}

    def apply(self, trainer: Trainer, count: int, extractor: str) -> None:
        names = withheld_scores(count, extractor)
        if not names or names == self._told:
            return
        self._told = names
        message = why_withheld(count, extractor)
        is_fit = trainer.state.fn == "fit"
        for callback in trainer.callbacks if is_fit else []:  # type: ignore[attr-defined]
            monitor = str(getattr(callback, "monitor", None))
            if not any(f"{monitor}/".startswith(f"val/{name}/") for name in names):
                continue
            if has_class(callback, "ModelCheckpoint"):
                self._paused.setdefault(callback, callback.save_top_k)
                callback.save_top_k = 0
            elif getattr(callback, "strict", True):
                raise ValueError(f"{type(callback).__name__} waits for {monitor}. {message}")
        consequence = " Without its score, no best checkpoint is kept." if self._paused else ""
        rank_zero_warn(f"{message}{consequence}")

    def undo(self) -> None:
        self._told = []
        while self._paused:
            callback, kept = self._paused.popitem()
            callback.save_top_k = kept
