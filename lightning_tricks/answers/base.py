"""What the files of answers share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning_tricks.answers.calibration import Calibration
from lightning_tricks.data.decoding import Held


class Answers:
    """Turns a model's outputs for some files into rows, and writes those.

    Attributes:
        calibration: The model's, unless the user chose a `min_score`.
        is_video: Whether the one file is a video, and an index is the number of a frame.
    """

    suffix: str
    calibration: Calibration
    is_video = False

    def __init__(self, files: Sequence[str], output: Path | None) -> None:
        self.files = files
        self.output = output or Path(f"predictions{self.suffix}")
        if self.output.suffix.lower() != self.suffix or self.output.is_dir():
            raise ValueError(f"--output must name a {self.suffix} file, not {output}.")

    def describe(self, indices: Sequence[int], prediction: Any) -> list[list[Any]]:
        """Return the rows of each image of a batch."""
        raise NotImplementedError

    def describe_one(self, index: int, image: str | Held, output: Any) -> list[Any]:
        """Return the rows of one file, or of one frame of a video."""
        return self.describe([index], output[None])[0]

    @property
    def threshold(self) -> float:
        assert self.calibration.threshold is not None
        return self.calibration.threshold

    def write(self, rows: list[Any]) -> None:
        raise NotImplementedError

    def in_words(self, rows: list[Any]) -> list[str]:
        """Return the lines that tell a person the answer for a single image."""
        raise NotImplementedError

    def finish(self, rows: list[Any]) -> None:
        """Write the rows, and print the answer if it is that of a single image."""
        self.write(rows)
        if len(self.files) == 1 and not self.is_video:
            print(*self.in_words(rows), sep="\n")
