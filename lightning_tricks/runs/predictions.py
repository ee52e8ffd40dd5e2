"""Writing a model's answers: as the module says, or else whatever its `predict_step` returns."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import move_data_to_device
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler

from lightning_tricks.core.namespaces import provides_loader
from lightning_tricks.core.preserve import shadowed
from lightning_tricks.runs.outputs import make_way
from lightning_tricks.runs.preparation import Batches
from lightning_tricks.runs.wishes import Wishes
from lightning_tricks.storage.files import write_csv
from lightning_tricks.storage.torch_files import write_torch_file


class PlainWriter(Callback):
    """Saves each batch's predictions as they are in `.pt`, or a row for each sample in `.csv`."""

    def __init__(self, files: Sequence[str] | None, output: Path | None) -> None:
        self.files = files
        self.output = output or Path("predictions.pt")
        if self.output.suffix.lower() not in (".pt", ".csv") or self.output.is_dir():
            raise ValueError(f"--output must name a .pt or .csv file, not {output}.")
        self.batches: list[Any] = []

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.world_size > 1:
            raise ValueError(
                "These predictions are kept in order on one device. Set --trainer.devices 1."
            )

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        if self.output.suffix.lower() == ".csv" and not (
            isinstance(outputs, Tensor) and outputs.ndim
        ):
            raise ValueError(
                f"predict_step returns a {type(outputs).__name__}, and a .csv takes a tensor with "
                "a row for each sample. Make --output a .pt file."
            )
        self.batches.append(move_data_to_device(outputs, "cpu"))

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.output.suffix.lower() == ".pt":
            write_torch_file(self.output, {"predictions": self.batches, "files": self.files})
            return
        table = torch.cat([batch.reshape(len(batch), -1) for batch in self.batches])
        columns = table.shape[1]
        header = [f"prediction_{n}" for n in range(columns)] if columns > 1 else ["prediction"]
        rows = [header, *table.tolist()]
        if self.files:
            rows = [[file, *row] for file, row in zip(["file", *self.files], rows, strict=True)]
        write_csv(self.output, rows)


class _MakingWay(Callback):
    """Moves an earlier result aside only once there is a new one."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            make_way(self.path)


def writing_callbacks(model: Any, data: Any, files: list[str] | None, wishes: Wishes) -> list[Any]:
    """Return what writes the predictions. The last has their file, which is free to be written."""
    if hasattr(model, "prediction_callbacks") and files is not None:
        callbacks = model.prediction_callbacks(data, files, wishes.output, wishes.pictures)
    elif wishes.pictures:
        raise ValueError(f"{type(model).__name__} draws no --pictures.")
    else:
        callbacks = [PlainWriter(files, wishes.output)]
    writer = callbacks[-1]
    wishes.apply(getattr(writer, "answers", writer), data)
    return callbacks


def predict(
    trainer: Trainer, model: LightningModule, data: Any, ckpt_path: str | None, wishes: Wishes
) -> Path:
    """Write the predictions, and return their file.

    Args:
        trainer: A Trainer that has not run yet.
        model: Its optional `prediction_callbacks` decides what is written.
        data: With `unlabelled_dataloader` it reads the source; else its `predict_dataloader` runs.
        ckpt_path: The weights, or None for those that the model holds.
        wishes: What to read and to write.
    """
    if reason := getattr(model, "refuses_prediction", None):
        raise ValueError(reason)
    files, inputs = _inputs(trainer, model, data, wishes.source)
    callbacks = writing_callbacks(model, data, files, wishes)
    written: Path = callbacks[-1].output
    if wishes.output is None:
        callbacks.insert(0, _MakingWay(written))
    trainer.callbacks.extend(callbacks)  # type: ignore[attr-defined]
    with _loaders_left_alone(data if provides_loader(data, "predict") else model):
        trainer.predict(
            model, **inputs, return_predictions=False, ckpt_path=ckpt_path, weights_only=True
        )
    return written


def _loaders_left_alone(owner: Any) -> AbstractContextManager[None]:
    """Keep Lightning from remaking a user's loaders, which fails on `DataLoader(dataset, 64)`."""
    if not provides_loader(owner, "predict"):
        return nullcontext()
    hook = owner.predict_dataloader
    return shadowed(
        owner, predict_dataloader=lambda: apply_to_collection(hook(), DataLoader, Batches)
    )


def _inputs(
    trainer: Trainer, model: LightningModule, data: Any, source: str | None
) -> tuple[list[str] | None, dict[str, Any]]:
    """Return the input files, if there are any, and the data argument of `Trainer.predict`."""
    reads_files = hasattr(data, "unlabelled_dataloader")
    if source is not None and not reads_files:
        owner = type(model if data is None else data).__name__
        raise ValueError(
            f"{owner} has no unlabelled_dataloader to read --input with. Without that flag, its "
            "predict_dataloader runs."
        )
    if source is None:
        if any(provides_loader(owner, "predict") for owner in (model, data)):
            return None, {"datamodule": data}
        if reads_files:
            raise ValueError("predict needs images. Give a file or a folder with --input.")
        raise ValueError("predict needs a predict_dataloader, in the module or its DataModule.")
    data.trainer = trainer
    files, loader = data.unlabelled_dataloader(source)
    if len(files) < trainer.world_size:
        loader = _whole_on_each_rank(loader)
    return files, {"dataloaders": loader}


def _whole_on_each_rank(loader: DataLoader[Any]) -> DataLoader[Any]:
    """Lightning refuses to leave a rank without a sample. The writers keep one answer for each."""
    sampler: DistributedSampler[Any] = DistributedSampler(loader.dataset, 1, 0, shuffle=False)
    return DataLoader(
        loader.dataset, loader.batch_size, sampler=sampler, collate_fn=loader.collate_fn
    )
