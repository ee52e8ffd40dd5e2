"""Passing a split through any module's own validation or test step."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset

from lightning_tricks.analysis.selection import FOLDS
from lightning_tricks.callbacks.base import Callback
from lightning_tricks.callbacks.rehearsal import (
    quiet_lightning,
    quiet_trainer,
    without_own_callbacks,
)
from lightning_tricks.core.namespaces import has_class
from lightning_tricks.core.preserve import preserved_rng, seed_generators, shadowed, uncalibrated
from lightning_tricks.experiments.scored_runs import has_split
from lightning_tricks.reporting.publish import publishing_nothing
from lightning_tricks.runs.preparation import Batches, Preparation
from lightning_tricks.runs.run import Run
from lightning_tricks.storage.torch_files import leaves

# A metric of a whole set, such as a correlation, says little on fewer.
MIN_FOLD_SAMPLES = 3


@dataclass
class Pass:
    """What one pass over a split gave.

    Attributes:
        metrics: What the module logged.
        samples: How many samples it had.
        seconds_per_sample: The step's median time.
        checksum: Of the batches, to tell whether two runs saw the same.
        log_probabilities: For each sample, if the module offers them.
        labels: The true classes that go with those.
        members: The same for each member of an ensemble, on a first axis.
    """

    metrics: dict[str, float] = field(default_factory=dict)
    samples: int = 0
    seconds_per_sample: float = 0.0
    checksum: float = 0.0
    log_probabilities: Tensor | None = None
    labels: Tensor | None = None
    members: Tensor | None = None


class _Collector(Callback):
    """Times the steps, and keeps each sample's log-probabilities without a second forward pass."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.result = Pass()
        self.seconds: list[float] = []
        self.columns: list[list[Tensor]] = []
        self._forward = run.model.forward
        self._latest: tuple[Any, Any] | None = None

    def remembering_forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._latest and _identities(self._latest[0]) == _identities((args, kwargs)):
            return self._latest[1]
        # An ensemble calls the module again for each member, and must get each one's answer.
        with shadowed(self.run.model, forward=self._forward):
            self._latest = (args, kwargs), self._forward(*args, **kwargs)
        return self._latest[1]

    def on_validation_batch_start(self, *_: Any, **__: Any) -> None:
        self._latest = None
        self._since = time.perf_counter()

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        tensors = [leaf for leaf in _tensors(batch) if leaf.ndim]
        size = len(max(tensors, key=Tensor.dim)) if tensors else 1
        self.result.checksum += sum(
            float(leaf.cpu().double().nan_to_num().sum()) for leaf in tensors
        )
        self.result.samples += size
        self.seconds.append((time.perf_counter() - self._since) / size)
        if dataloader_idx == 0 and (member := getattr(pl_module, "log_probabilities", None)):
            with trainer.precision_plugin.forward_context():
                columns = list(member(batch))
            if self.run.ensemble:
                logits = torch.stack(self.run.ensemble.outputs, 1)
                columns.append(logits.float().log_softmax(-1))
            self.columns.append([column.cpu() for column in columns])

    on_test_batch_start = on_validation_batch_start
    on_test_batch_end = on_validation_batch_end

    def finished(self, logged: list[Any]) -> Pass:
        result = self.result
        result.metrics = {name: float(value) for loader in logged for name, value in loader.items()}
        # The median leaves out the first batches, which set up kernels.
        result.seconds_per_sample = float(torch.tensor(self.seconds or [0.0]).median())
        if self.columns:
            joined = [torch.cat(column).clone() for column in zip(*self.columns, strict=True)]
            result.log_probabilities = joined[0].float()
            result.labels = joined[1]
            result.members = joined[2].transpose(0, 1) if len(joined) > 2 else None
        return result


def _identities(arguments: Any) -> list[int]:
    return [id(leaf) for leaf in leaves(arguments)]


def _tensors(batch: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(batch) if isinstance(leaf, Tensor)]


class Evaluator:
    """Scores the weights that a run's model holds, in the run's precision.

    Args:
        run: The run.
        data: A DataModule or a validation loader; by default the run's.
    """

    def __init__(self, run: Run, data: Any = None) -> None:
        self.run = run
        is_loader = data is not None and not has_class(data, "LightningDataModule")
        if isinstance(data, list) and _tensors(data):
            data = Batches(data)
        self.loader = data if is_loader else None
        self.data = None if is_loader else data or run.data

        self._preparation = Preparation(run.model, lambda: None) if is_loader else run.preparation

    @property
    def source(self) -> Any:
        """What has the loaders, unless one was given."""
        return self.run.model if self.data is None else self.data

    def has(self, split: str) -> bool:
        return split == "val" if self.loader is not None else has_split(self.source, split)

    def score(self, split: str, loader: Any = None) -> Pass:
        """Run a whole split, or another loader in its place."""
        model = self.run.model
        collector = _Collector(self.run)
        loader = self.loader if loader is None else loader
        with self._undisturbed(), ExitStack() as undo:
            if hasattr(model, "log_probabilities"):
                undo.enter_context(shadowed(model, forward=collector.remembering_forward))
            if loader is not None and self.data is not None:
                undo.enter_context(shadowed(self.data, **{f"{split}_dataloader": lambda: loader}))
            source = {"dataloaders": loader} if self.data is None else {"datamodule": self.data}
            trainer = quiet_trainer(model, self.run.precision, callbacks=[collector])
            evaluate = trainer.test if split == "test" else trainer.validate
            undo.enter_context(publishing_nothing())
            return collector.finished(evaluate(model, verbose=False, **source))

    @contextmanager
    def _undisturbed(self) -> Iterator[None]:
        """Give every pass the same random numbers, and leave the model on its device."""
        model = self.run.model
        device = model.device
        with (
            quiet_lightning(),
            self._preparation.held(),
            without_own_callbacks(model),
            # Only the weights that serve have a temperature, which would favour their row.
            uncalibrated(model),
            preserved_rng(device),
        ):
            seed_generators(0)
            try:
                yield
            finally:
                model.to(device)

    def folds(self, split: str) -> list[Any]:
        """Return loaders of disjoint parts of a split, or none if it cannot be parted."""
        with self._undisturbed():
            loader = self.loader
            if loader is None:
                loader = getattr(self.source, f"{split}_dataloader")()
            if isinstance(loader, list | tuple | dict) and not _tensors(loader):
                several = loader.values() if isinstance(loader, dict) else loader
                parts = [_by_samples(one) if _has_plain_batches(one) else [] for one in several]
                if len(set(map(len, parts))) > 1:
                    return []
                return [list(fold) for fold in zip(*parts, strict=True)]
            if _has_plain_batches(loader):
                return _by_samples(loader)
            batches = list(loader)
        count = min(FOLDS, len(batches))
        return [Batches(batches[fold::count]) for fold in range(count)] if count > 1 else []


def _has_plain_batches(loader: Any) -> bool:
    is_indexed = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
    return is_indexed and loader.batch_size is not None


def _by_samples(loader: DataLoader[Any]) -> list[Any]:
    indices = list(loader.sampler)
    count = min(FOLDS, len(indices) // MIN_FOLD_SAMPLES)
    if count < 2:
        return []
    return [
        DataLoader(
            Subset(loader.dataset, indices[fold::count]),
            loader.batch_size,
            num_workers=loader.num_workers,
            collate_fn=loader.collate_fn,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
        )
        for fold in range(count)
    ]
