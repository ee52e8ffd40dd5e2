"""The result of `compare`: as data, as a table and as files."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning_tricks.analysis.scores import SCORES, bootstrap_scores, interval, reliability_curve
from lightning_tricks.analysis.selection import paired_interval
from lightning_tricks.experiments.compare.rows import Row, accuracy_by_size, per_sample
from lightning_tricks.experiments.compare.scoring import Scorer
from lightning_tricks.experiments.compare.verdict import difference, judge
from lightning_tricks.reporting.plots import plot_curves, plot_reliability
from lightning_tricks.reporting.publish import save_figure
from lightning_tricks.reporting.tables import markdown_table
from lightning_tricks.runs.run import Run
from lightning_tricks.storage.files import write_json
from lightning_tricks.storage.formats import CONFIG_KEY
from lightning_tricks.storage.run_folder import LAST, RunFolder

# Each score's heading, and the factor and decimals with which it is shown.
COLUMNS = {"accuracy": ("accuracy %", 100, 2), "nll": ("NLL", 1, 3), "ece": ("ECE %", 100, 2)}
MAX_OTHER_METRICS = 3


class Comparison:
    """What `compare` found. Print it for a table.

    Attributes:
        rows: Each set of weights by its name, with the metrics that the module logged for it.
        best: The name to use, which `Run.using` and `--use` take.
        metric: The metric that chose it.
        mode: Whether its `min` or its `max` is best.
        differences: Each row's difference from the first in that metric, with a 95% interval.
        verdict: The choice, and what it gains on samples that had no part in it.
        skipped: Why each set of weights that has no row could not be scored.
    """

    def __init__(self, scorer: Scorer, rows: Sequence[Row]) -> None:
        self.metric = scorer.metric
        self.mode = scorer.mode
        self.rows = {row.name: row.metrics for row in rows}
        self.differences = {row.name: difference(scorer, row, rows[0]) for row in rows[1:]}
        self.verdict = judge(scorer, rows)
        self.best = self.verdict.best
        self.skipped = scorer.skipped
        self._rows = rows
        self._notes = [note for run in scorer.evaluators if (note := _selection_note(run))]
        self._split = scorer.splits[-1]
        self._passes = [row.passes[self._split] for row in rows]
        self._has_probabilities = all(done.log_probabilities is not None for done in self._passes)
        self._records = self._made_records()

    def records(self) -> list[dict[str, Any]]:
        """Return the rows of the JSON file."""
        return self._records

    def _made_records(self) -> list[dict[str, Any]]:
        records = []
        for row, done in zip(self._rows, self._passes, strict=True):
            record: dict[str, Any] = {"name": row.name, **row.metrics}
            if found := self.differences.get(row.name):
                record |= {"difference": found.mean, "low": found.low, "high": found.high}
            record |= {"networks": row.networks, "ms_per_image": 1e3 * done.seconds_per_sample}
            records.append(record)
        if self._has_probabilities:
            self._add_scores(records)
        return records

    def _add_scores(self, records: list[dict[str, Any]]) -> None:
        first = self._passes[0]
        predictions: Any = [done.log_probabilities for done in self._passes]
        scores, resampled = bootstrap_scores(predictions, first.labels)  # type: ignore[arg-type]
        intervals = interval(resampled - resampled[:, :1])
        for index, (record, done) in enumerate(zip(records, self._passes, strict=True)):
            for column, score in enumerate(SCORES):
                record[score] = float(scores[index, column])
                record[f"{score}_difference"] = float(scores[index, column] - scores[0, column])
                record[f"{score}_low"], record[f"{score}_high"] = intervals[index, column].tolist()
            if index:
                # Resamples of a few images that all rows get right would show no spread.
                right = [per_sample(own, "accuracy") for own in (done, first)]
                _, low, high = paired_interval(right[0], right[1], binary=True)
                record |= {"accuracy_low": low, "accuracy_high": high}
            record["accuracy_by_size"] = accuracy_by_size(done)

    def __repr__(self) -> str:
        samples = self._passes[0].samples
        better = "higher" if self.mode == "max" else "lower"
        heading = f"{samples:,} {self._split} samples."
        if len(self._rows) > 1 and (self._has_probabilities or any(self.differences.values())):
            heading += " In brackets: 95% interval of the paired difference from the first row."
        lines = [
            heading,
            "",
            markdown_table(self._table()),
            "",
            *(f"Left out {name}: {reason}" for name, reason in self.skipped.items()),
            *self._notes,
        ]
        if not self._has_probabilities and any(row.networks > 1 for row in self._rows):
            lines.append("Ensembles average the outputs as they are, unless they are known logits.")
        return "\n".join(
            [*lines, f"Judged by {self.metric}; {better} is better.", self.verdict.text]
        )

    def _table(self) -> list[list[str]]:
        others = [name for name in self._rows[0].metrics if name != self.metric]
        others = [] if self._has_probabilities else others[:MAX_OTHER_METRICS]
        scores = list(COLUMNS) if self._has_probabilities else []
        titles = [COLUMNS[score][0] for score in scores]
        table = [["weights", *titles, self.metric, *others, "networks", "ms/sample"]]
        for index, record in enumerate(self._records):
            cells = [record["name"], *(_score_cell(record, score, index > 0) for score in scores)]
            judged = f"{record.get(self.metric, math.nan):.4g}"
            if "low" in record and not scores:
                judged += f" [{record['low']:+.3g}, {record['high']:+.3g}]"
            cells += [judged, *(f"{record[name]:.4g}" if name in record else "" for name in others)]
            table.append([*cells, str(record["networks"]), f"{record['ms_per_image']:.2f}"])
        return table

    def write(self, output: Path) -> None:
        """Write JSON to `output` and, for a classifier, figures to `figures` beside it."""
        gain = self.verdict.gain
        content = {
            "metric": self.metric,
            "mode": self.mode,
            "best": self.best,
            "held_out_gain": gain and gain._asdict(),
            "settled": self.verdict.is_settled,
            "split": self._split,
            "images": self._passes[0].samples,
            "rows": self._records,
            "skipped": self.skipped,
        }
        write_json(output, content)
        if self._has_probabilities:
            self._draw(RunFolder(output.parent).figures)

    def _draw(self, figures: Path) -> None:
        curves = {
            row.name: reliability_curve(done.log_probabilities, done.labels)  # type: ignore[arg-type]
            for row, done in zip(self._rows, self._passes, strict=True)
        }
        save_figure(plot_reliability(curves), figures / "reliability.png")
        by_size = {
            record["name"]: (range(1, record["networks"] + 1), record["accuracy_by_size"])
            for record in self._records
            if record["accuracy_by_size"]
        }
        if by_size:
            figure = plot_curves(
                {f"{self._split} accuracy": by_size}, "members, last first", (6, 4)
            )
            first = self._records[0]
            figure.axes[0].axhline(first["accuracy"], color="0.3", linestyle=":", label="first row")
            figure.axes[0].legend(fontsize="small", frameon=False)
            save_figure(figure, figures / "ensemble_size.png")


def _selection_note(run: Run) -> str | None:
    """Say so if the validation split has already had a say in which checkpoint this is."""
    checkpoint = run.checkpoint
    is_our_last = CONFIG_KEY in checkpoint.content and checkpoint.path.stem == LAST
    if is_our_last or not checkpoint.monitor:
        return None
    return (
        f"{checkpoint.path} is from epoch {checkpoint.content.get('epoch')}. If "
        f"{checkpoint.monitor[0]} chose it, its served weights are flattered, and it lacks later "
        "averages."
    )


def _score_cell(record: dict[str, Any], score: str, with_interval: bool) -> str:
    _, factor, decimals = COLUMNS[score]
    cell = f"{record[score] * factor:.{decimals}f}"
    if not with_interval:
        return cell
    low, high = (f"{record[f'{score}_{end}'] * factor:+.{decimals}f}" for end in ("low", "high"))
    return f"{cell} [{low}, {high}]"
