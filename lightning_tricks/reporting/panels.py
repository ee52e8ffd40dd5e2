"""Interactive panels for W&B, beside the figures that every logger gets."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from lightning_tricks.core.namespaces import has_class
from lightning_tricks.core.pixels import to_bytes
from lightning_tricks.layers.detections import Boxes, confident
from lightning_tricks.reporting.plots import Curve
from lightning_tricks.storage.paths import is_remote

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def wandb_loggers(trainer: "Trainer") -> list[Any]:
    """Return the W&B loggers that this rank may write to. Without one, wandb is never imported."""
    writes = trainer.is_global_zero and not trainer.fast_dev_run  # type: ignore[attr-defined]
    return [logger for logger in trainer.loggers if writes and has_class(logger, "WandbLogger")]


def publish_chart(trainer: "Trainer", name: str, curves: Mapping[str, Curve], x_label: str) -> None:
    """Log named curves as `charts/<name>`."""
    for logger in wandb_loggers(trainer):
        import wandb

        xs, ys = (
            [np.asarray(curve[axis]).tolist() for curve in curves.values()] for axis in (0, 1)
        )
        chart = wandb.plot.line_series(xs, ys, list(curves), name, x_label)
        logger.log_metrics({f"charts/{name}": chart})


def publish_table(trainer: "Trainer", name: str, columns: list[str], rows: list[list[Any]]) -> None:
    """Log rows as `tables/<name>`."""
    for logger in wandb_loggers(trainer):
        logger.log_table(f"tables/{name}", columns, rows)


def publish_boxes(
    trainer: "Trainer",
    name: str,
    images: Sequence[Tensor],
    pairs: Sequence[tuple[Boxes, Boxes]],
    classes: Sequence[str],
) -> None:
    """Log images in [0, 1] as `boxes/<name>`, with their detections and true boxes as overlays."""

    def overlay(boxes: Boxes) -> dict[str, Any]:
        items = []
        pairs = zip(boxes["boxes"].view(-1, 4).tolist(), boxes["labels"].tolist(), strict=True)
        for index, (box, label) in enumerate(pairs):
            position = dict(zip(("minX", "minY", "maxX", "maxY"), box, strict=True))
            scores = (
                {"scores": {"score": float(boxes["scores"][index])}} if "scores" in boxes else {}
            )
            items.append({"position": position, "domain": "pixel", "class_id": label} | scores)
        return {"box_data": items, "class_labels": dict(enumerate(classes))}

    for logger in wandb_loggers(trainer):
        pixels = [to_bytes(x).expand(3, -1, -1).permute(1, 2, 0).numpy() for x in images]
        boxes = [
            {"found": overlay(confident(found)), "true": overlay(true)}
            for found, true in pairs[: len(images)]
        ]
        logger.log_image(f"boxes/{name}", pixels, boxes=boxes)


def log_study_table(
    name: str, rows: Sequence[Mapping[str, Any]], folder: Path, **run_options: Any
) -> None:
    """Log the plain values of some rows as `tables/<name>`, in a W&B run of their own."""
    import wandb

    plain = (key for row in rows for key in row if isinstance(row[key], str | int | float))
    columns: list[Any] = list(dict.fromkeys(plain))
    table = wandb.Table(columns, [[row.get(key) for key in columns] for row in rows])
    # W&B's own files need a local disk.
    local = None if is_remote(folder) else folder.absolute()
    with wandb.init(job_type=name, name=name, dir=local, **run_options) as run:
        run.log({f"tables/{name}": table})
