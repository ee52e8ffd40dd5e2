"""The commands that measure finished runs."""

import shlex
from argparse import Namespace
from pathlib import Path
from statistics import fmean
from typing import Any

from lightning_tricks.analysis.attacks import STRENGTHS
from lightning_tricks.experiments.attack import attack_run, write_attacks
from lightning_tricks.experiments.compare import study
from lightning_tricks.experiments.geometry import connect, probe_run, run_sharpness
from lightning_tricks.experiments.scored_runs import open_runs, run_names
from lightning_tricks.reporting.panels import log_study_table
from lightning_tricks.reporting.plots import plot_curves
from lightning_tricks.reporting.publish import save_figure
from lightning_tricks.reporting.tables import markdown_table
from lightning_tricks.runs.outputs import refuse_precious, require_free
from lightning_tricks.runs.recipes import read_recipes, write_recipes
from lightning_tricks.runs.run import Run
from lightning_tricks.storage.files import write_json
from lightning_tricks.storage.run_folder import RunFolder

# What each command draws beside its output.
FIGURES = {
    "compare": ("reliability", "ensemble_size"),
    "robustness": ("robustness", "attacked_gates"),
    "geometry": ("paths",),
}


def _open_runs(command: str, options: Namespace) -> tuple[list[Run], Path]:
    runs = open_runs(options.runs, options.root)
    output = options.output or runs[0].folder / f"{command}.json"
    refuse_precious(output, data=runs[0].data)
    beside = RunFolder(output.parent)
    for name in () if beside.is_ours() else FIGURES.get(command, ()):
        require_free(beside.figures / f"{name}.png")
    return runs, output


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
    print(f"\nWrote {output}, and figures to {RunFolder(output.parent).figures}")


def compare(options: Namespace) -> None:
    runs, output = _open_runs("compare", options)
    for run in runs:
        run.swag_samples = options.swag_samples
    comparison = study.compare(runs, None, options.metric, options.mode, options.soup)
    print(comparison)
    comparison.write(output)
    home = runs[0]
    if home.recipes:
        write_recipes(home.folder, read_recipes(home.folder) | home.recipes)
    if options.wandb:
        log_study_table("compare", comparison.records(), home.folder, project=options.wandb)
    if comparison.best in home.names:
        flags = ["--ckpt_path", str(options.runs[0]), "--use", comparison.best]
        print(f"validate, predict and export take it as: {shlex.join(flags)}")
    print(f"\nWrote {output}")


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
        save_figure(
            plot_curves(panels, "t"), figure := RunFolder(output.parent).figures / "paths.png"
        )
        for shape, (_, accuracies) in panels["accuracy"].items():
            print(f"The lowest accuracy on the {shape} is {100 * min(accuracies):.1f}%.")
        print(f"Wrote {figure}")
