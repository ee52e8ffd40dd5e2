"""The commands that measure finished runs."""

from argparse import Namespace
from pathlib import Path
from statistics import fmean
from typing import Any

from lightning_tricks.analysis.attacks import STRENGTHS
from lightning_tricks.core.hardware import fastest_precision
from lightning_tricks.experiments.attack import attack_run, write_attacks
from lightning_tricks.experiments.compare import Comparison
from lightning_tricks.experiments.geometry import connect, probe_run, run_sharpness
from lightning_tricks.reporting.panels import log_study_table
from lightning_tricks.reporting.plots import plot_curves
from lightning_tricks.reporting.publish import save_figure
from lightning_tricks.reporting.tables import markdown_table
from lightning_tricks.runs.saved_run import SavedRun, run_names
from lightning_tricks.storage.files import write_json

# Each score's heading, and the factor and decimals with which it is shown.
COLUMNS = {"accuracy": ("accuracy %", 100, 2), "nll": ("NLL", 1, 3), "ece": ("ECE %", 100, 2)}


def _open_runs(command: str, options: Namespace) -> tuple[list[SavedRun], Path]:
    precision = fastest_precision("auto")
    runs = [SavedRun(path, precision, options.root) for path in options.runs]
    return runs, options.output or runs[0].folder / f"{command}.json"


def robustness(options: Namespace) -> None:
    options.strengths = options.strengths or STRENGTHS
    runs, output = _open_runs("robustness", options)
    results = {
        name: attack_run(run, options.strengths, options.jpeg_quality)
        for name, run in zip(run_names(runs), runs, strict=True)
    }
    rows = [["% at strength", *(f"{strength:g}" for strength in options.strengths)]]
    for name, result in results.items():
        series = {"accuracy": result.accuracy, "after JPEG": result.defended_accuracy}
        if result.execution_rates[0]:
            series["executed"] = [fmean(rates) for rates in result.execution_rates]
        for title, values in series.items():
            rows.append([f"{name}: {title}", *(f"{100 * value:.1f}" for value in values)])
    print(markdown_table(rows))
    write_attacks(results, output)
    print(f"\nWrote {output}, and figures to {output.parent / 'figures'}")


def compare(options: Namespace) -> None:
    runs, output = _open_runs("compare", options)
    comparison = Comparison(runs, options.swag_samples)
    rows = comparison.rows()
    print(f"{len(comparison.labels):,} {comparison.split} images.", end=" ")
    print("In brackets: 95% interval of the paired difference from the first row.\n")
    headings = ["weights", *(column[0] for column in COLUMNS.values()), "networks", "ms/image"]
    print(markdown_table([headings, *(_cells(row, row is rows[0]) for row in rows)]))
    comparison.write(rows, output)
    if options.wandb:
        log_study_table("compare", rows, project=options.wandb, dir=runs[0].folder.absolute())
    print(f"\nWrote {output}, and figures to {output.parent / 'figures'}")


def _cells(row: dict[str, Any], is_baseline: bool) -> list[str]:
    cells = [row["name"]]
    for score, (_, factor, decimals) in COLUMNS.items():
        low, high = (f"{row[f'{score}_{end}'] * factor:+.{decimals}f}" for end in ("low", "high"))
        cells.append(
            f"{row[score] * factor:.{decimals}f}" + ("" if is_baseline else f" [{low}, {high}]")
        )
    return [*cells, str(row["networks"]), f"{row['ms_per_image']:.2f}"]


def probe(options: Namespace) -> None:
    runs, output = _open_runs("probe", options)
    results = dict(
        zip(run_names(runs), (probe_run(run, options.layers) for run in runs), strict=True)
    )
    rows = [[run, name, f"{100 * x:.1f}"] for run in results for name, x in results[run].items()]
    print(markdown_table([["run", "layer", "accuracy %"], *rows]))
    write_json(output, results)
    print(f"\nWrote {output}")


def geometry(options: Namespace) -> None:
    runs, output = _open_runs("geometry", options)
    sharpness = {
        n: run_sharpness(r, options.images) for n, r in zip(run_names(runs), runs, strict=True)
    }
    print(markdown_table([["run", "sharpness"], *([k, f"{v:.3g}"] for k, v in sharpness.items())]))
    sizes = options.steps, options.points, options.images
    paths = {s: connect(runs[0], runs[1], s, *sizes) for s in options.paths if len(runs) == 2}
    write_json(output, {"sharpness": sharpness, "paths": paths})
    print(f"\nWrote {output}")
    if paths:
        panels: Any = {
            key: {
                shape: ([r["t"] for r in rows], [r[key] for r in rows])
                for shape, rows in paths.items()
            }
            for key in ("train_loss", "accuracy")
        }
        save_figure(plot_curves(panels, "t"), figure := output.parent / "figures" / "paths.png")
        for shape, (_, accuracies) in panels["accuracy"].items():
            print(f"The lowest accuracy on the {shape} is {100 * min(accuracies):.1f}%.")
        print(f"Wrote {figure}")
