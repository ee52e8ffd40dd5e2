"""Did averaging or ensembling help? Scores everything that runs recorded, on the same images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_tricks.analysis.scores import SCORES, bootstrap_scores, interval, reliability_curve
from lightning_tricks.optim.ensembling import fit_mixture_weights, mix_log_probabilities
from lightning_tricks.reporting.plots import plot_curves, plot_reliability
from lightning_tricks.reporting.publish import save_figure
from lightning_tricks.runs.saved_run import Predictions, SavedRun, run_names
from lightning_tricks.storage.files import write_json

FOLDS = 5


@dataclass
class Candidate:
    """One way to predict, with its log-probabilities on the scored split."""

    name: str
    log_probabilities: Tensor
    networks: int
    seconds_per_image: float
    #: The accuracy of the last 1, 2, ... members, for an ensemble with equal weights.
    accuracy_by_size: list[float] | None = None


class Comparison:
    """Scores on the test split or, without one, on the validation split.

    Args:
        runs: Runs on the same images. Differences are from the first one's raw weights.
        swag_samples: Networks in SWAG's Bayesian model average.
    """

    def __init__(self, runs: Sequence[SavedRun], swag_samples: int = 30) -> None:
        if swag_samples < 1:
            raise ValueError(f"swag_samples must be positive, not {swag_samples}")
        self.runs, self.swag_samples = runs, swag_samples
        data = runs[0].data
        self.split = runs[0].scored_split
        self.labels = data.dataset(self.split).labels
        for run in runs[1:]:
            same = np.array_equal(
                run.data.listed(self.split).images, data.listed(self.split).images
            )
            if not same or run.data.class_names != data.class_names:
                raise ValueError(
                    f"{run.folder} and {runs[0].folder} differ in their {self.split} images or "
                    "classes. Compare runs with the same root, val_fraction and split_seed."
                )
        self.candidates = list(self._all_candidates())

    def _all_candidates(self) -> Iterator[Candidate]:
        served = []
        for run, name in zip(self.runs, run_names(self.runs), strict=True):
            for candidate in self._candidates(run):
                candidate.name = (
                    f"{name}: {candidate.name}" if len(self.runs) > 1 else candidate.name
                )
                yield candidate
            if len(self.runs) > 1:
                run.load_served()
                served.append(run.predict([self.split]))
        if served:
            yield self._ensemble("ensemble of the runs", served)

    def _candidates(self, run: SavedRun) -> Iterator[Candidate]:
        run.load_raw()
        yield self._ensemble("raw", [run.predict([self.split])])
        for name, state in run.states.items():
            if "average" in state:
                run.load_average(state)
                label = f"{name}, mean" if "variance" in state else name
                yield self._ensemble(label, [run.predict([self.split])])
            if "variance" in state:
                samples = run.each_sample(state, self.swag_samples)
                yield self._ensemble(
                    f"{name}, samples", [run.predict([self.split]) for _ in samples]
                )
            if state.get("members"):
                splits = sorted({self.split} | ({"val"} & run.data.splits.keys()))
                members = [run.predict(splits) for _ in run.each_member(state)]
                yield self._ensemble(name, members)
                if "val" in splits and len(members) > 1:
                    yield self._weighted(
                        f"{name}, weighted", members, run.data.dataset("val").labels
                    )

    def _ensemble(self, name: str, members: list[Predictions]) -> Candidate:
        total, accuracies = torch.tensor(-torch.inf), []
        for member in reversed(members):
            total = total.logaddexp(member.log_probabilities[self.split])
            accuracies.append(float((total.argmax(1) == self.labels).float().mean()))
        seconds = sum(member.seconds_per_image for member in members)
        curve = accuracies if len(members) > 1 else None
        return Candidate(name, total - np.log(len(members)), len(members), seconds, curve)

    def _weighted(self, name: str, members: list[Predictions], val_labels: Tensor) -> Candidate:
        val, scored = (
            torch.stack([member.log_probabilities[split] for member in members])
            for split in ("val", self.split)
        )
        if self.split == "val":
            mixed = cross_fitted_mixture(val, val_labels)
        else:
            mixed = mix_log_probabilities(scored, fit_mixture_weights(val, val_labels))
        return Candidate(name, mixed, len(members), sum(m.seconds_per_image for m in members))

    def rows(self) -> list[dict[str, Any]]:
        """Return each candidate's scores, their differences from the first, and 95% intervals."""
        predictions = [candidate.log_probabilities for candidate in self.candidates]
        scores, resampled = bootstrap_scores(predictions, self.labels)
        intervals = interval(resampled - resampled[:, :1])
        rows = []
        for index, candidate in enumerate(self.candidates):
            row: dict[str, Any] = {"name": candidate.name}
            for column, score in enumerate(SCORES):
                row[score] = float(scores[index, column])
                row[f"{score}_difference"] = float(scores[index, column] - scores[0, column])
                row[f"{score}_low"], row[f"{score}_high"] = intervals[index, column].tolist()
            cost = {
                "networks": candidate.networks,
                "ms_per_image": 1e3 * candidate.seconds_per_image,
            }
            rows.append(row | cost | {"accuracy_by_size": candidate.accuracy_by_size})
        return rows

    def write(self, rows: list[dict[str, Any]], output: Path) -> None:
        """Write the rows as JSON to `output`, and the figures to `figures` beside it."""
        write_json(output, {"split": self.split, "images": len(self.labels), "rows": rows})
        figures = output.parent / "figures"
        curves = {
            c.name: reliability_curve(c.log_probabilities, self.labels) for c in self.candidates
        }
        save_figure(plot_reliability(curves), figures / "reliability.png")
        by_size = {
            candidate.name: (range(1, candidate.networks + 1), candidate.accuracy_by_size)
            for candidate in self.candidates
            if candidate.accuracy_by_size
        }
        if by_size:
            figure = plot_curves({f"{self.split} accuracy": by_size}, "members, last first", (6, 4))
            figure.axes[0].axhline(rows[0]["accuracy"], color="0.3", linestyle=":", label="raw")
            figure.axes[0].legend(fontsize="small", frameon=False)
            save_figure(figure, figures / "ensemble_size.png")


def cross_fitted_mixture(members: Tensor, labels: Tensor) -> Tensor:
    """Mix each fold of the samples with weights that were fitted on the other folds."""
    mixed, folds = torch.empty_like(members[0]), torch.arange(len(labels)) % FOLDS
    for fold in folds.unique():
        held = folds == fold
        weights = fit_mixture_weights(members[:, ~held], labels[~held])
        mixed[held] = mix_log_probabilities(members[:, held], weights)
    return mixed
