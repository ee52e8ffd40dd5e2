"""The robustness of finished runs, side by side."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from lightning_tricks.analysis.attacks import Robustness, robustness
from lightning_tricks.experiments.scored_runs import loader, scored_split
from lightning_tricks.reporting.plots import Curve, plot_curves
from lightning_tricks.reporting.publish import save_figure
from lightning_tricks.runs.run import Run
from lightning_tricks.storage.files import write_json
from lightning_tricks.storage.run_folder import RunFolder


def attack_run(run: Run, strengths: Sequence[float], jpeg_quality: int) -> Robustness:
    """Attack the weights that a run serves, on its test split or else its validation split."""
    run.require("robustness", model=["log_probabilities"], data=["format"])
    mean, std = run.data.format.mean, run.data.format.std
    with run.autocast():
        return robustness(
            run.model, loader(run, scored_split(run.data)), mean, std, strengths, jpeg_quality
        )


def write_attacks(results: Mapping[str, Robustness], output: Path) -> None:
    """Write the results as JSON to `output`, and their figures to `figures` beside it."""
    write_json(output, {name: asdict(result) for name, result in results.items()})
    panels: dict[str, dict[str, Curve]] = {
        "Accuracy under attack": {n: (r.strengths, r.accuracy) for n, r in results.items()},
        "With the JPEG defence": {
            n: (r.strengths, r.defended_accuracy) for n, r in results.items()
        },
    }
    figure = plot_curves(panels, "strength in grey levels")
    for ax in figure.axes:
        ax.set_ylim(0, 1)
    save_figure(figure, RunFolder(output.parent).figures / "robustness.png")

    gated: dict[str, dict[str, Curve]] = {
        f"Execution rates, {name}": {
            f"strength {strength:g}": (range(1, len(rates) + 1), rates)
            for strength, rates in zip(result.strengths, result.execution_rates, strict=True)
        }
        for name, result in results.items()
        if result.execution_rates[0]
    }
    if gated:
        save_figure(
            plot_curves(gated, "block"), RunFolder(output.parent).figures / "attacked_gates.png"
        )
