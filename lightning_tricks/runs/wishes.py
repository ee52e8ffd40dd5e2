"""What a user asks of `predict`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_tricks.runs.outputs import refuse_precious, require_free
from lightning_tricks.storage.paths import as_path


@dataclass(frozen=True)
class Wishes:
    """What a user asks of `predict`.

    Attributes:
        source: An input file or folder.
        output: The file to write; by default `predictions`, with the writer's suffix.
        pictures: A folder for whatever the model draws.
        top_k: How many classes to name, for a writer that has such a number.
        min_score: Likewise the lowest score of a box or a label.
    """

    source: str | None = None
    output: Path | None = None
    pictures: Path | None = None
    top_k: int | None = None
    min_score: float | None = None

    def apply(self, writer: Any, data: Any) -> None:
        """Set a writer's options, and raise unless its `output` may be written."""
        if self.top_k is not None:
            if not getattr(writer, "top_k", None):
                raise ValueError(
                    "--top_k ranks the classes of a classifier with one label an image."
                )
            writer.top_k = self.top_k
        if self.min_score is not None:
            if not hasattr(writer, "min_score"):
                raise ValueError("--min_score is for boxes, or for several labels an image.")
            writer.min_score = self.min_score
        if self.output:
            refuse_precious(writer.output, [as_path(self.source)] if self.source else [], data)
        else:
            require_free(writer.output)
