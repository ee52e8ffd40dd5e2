"""Did it help? A base config and its variants, on the same seeds."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Any

from lightning_tricks.analysis.paired import paired_difference
from lightning_tricks.experiments.outcomes import (
    Outcome,
    Runner,
    fingerprint,
    forget_files,
    judged_metric,
    run_once,
    study_folder,
)
from lightning_tricks.reporting.plots import plot_forest
from lightning_tricks.reporting.publish import save_figure
from lightning_tricks.storage.files import write_json

BASE = ""


@dataclass
class Ablation:
    """A finished study. `base` and each of `variants` are rows of plain data."""

    folder: Path
    metric: str
    mode: str
    seeds: list[int]
    base: dict[str, Any]
    variants: list[dict[str, Any]]

    def write(self, output: Path) -> Path:
        """Write JSON to `output` and a forest plot beside it, and return the plot's path."""
        write_json(output, {key: value for key, value in vars(self).items() if key != "folder"})
        good = "higher" if self.mode == "max" else "lower"
        label = f"{self.metric}, variant − base ({good} is better)"
        save_figure(plot_forest(self.variants, label), figure := output.with_suffix(".png"))
        return figure


def ablate(
    runner: Runner,
    overlays: Mapping[str, Sequence[str]],
    seeds: int,
    metric: str | None = None,
    mode: str | None = None,
    tell: Callable[[str], None] = print,
) -> Ablation:
    """Run the base and each named overlay of flags with so many seeds, from the base's own on."""
    if seeds < 2:
        raise ValueError("An interval needs at least 2 seeds, and 5 are much better.")
    forget_files()
    configs = {name: runner.resolve(flags) for name, flags in {BASE: (), **overlays}.items()}
    numbers = [configs[BASE]["seed_everything"] + offset for offset in range(seeds)]
    for name in overlays:
        if fingerprint(configs[name]) == fingerprint(configs[BASE]):
            tell(f"{name} does not change the config.")
    folder = study_folder(runner, configs[BASE], "ablate")

    # Variants on the same data follow each other, so that it is decoded once. Among them, seeds
    # go first, so that a change in the machine's pace hits all alike.
    data = {name: json.dumps(config.get("data")) for name, config in configs.items()}
    kinds = list(dict.fromkeys(data.values()))
    jobs = sorted(
        ((s, name) for s in numbers for name in configs), key=lambda j: kinds.index(data[j[1]])
    )
    runs: dict[str, list[tuple[Outcome, Path]]] = {name: [] for name in configs}
    judged = None
    for index, (seed, name) in enumerate(jobs, 1):
        outcome, place = run_once(runner, configs[name] | {"seed_everything": seed}, folder)
        runs[name].append((outcome, place))
        if not outcome.diverged:
            judged = judged or judged_metric(outcome, metric, mode)
        result = "diverged" if outcome.diverged or not judged else f"{outcome.value(judged[0]):.4g}"
        tell(f"[{index}/{len(jobs)}] {name or 'base'}, seed {seed}: {result}")
    metric, mode = judged or judged_metric(runs[BASE][0][0], metric, mode)

    rows = {name: _row(name or "base", own, metric) for name, own in runs.items()}
    base = rows.pop(BASE)
    for row in rows.values():
        row |= asdict(paired_difference(base["values"], row["values"], mode == "max", len(rows)))
        if row["diverged"] == seeds and not base["diverged"]:
            row["verdict"] = "worse"
        elif row["verdict"] == "better" and row["diverged"] > base["diverged"]:
            row["verdict"] = "inconclusive"
        gains = (new - old for old, new in zip(base["values"], row["values"], strict=True))
        row["seeds_ahead"] = sum(gain > 0 if mode == "max" else gain < 0 for gain in gains)
        row["time_ratio"] = row["seconds"] / max(base["seconds"], 1e-9)
    return Ablation(folder, metric, mode, numbers, base, list(rows.values()))


def _row(name: str, runs: list[tuple[Outcome, Path]], metric: str) -> dict[str, Any]:
    values = [outcome.value(metric) for outcome, _ in runs]
    return {
        "name": name,
        "mean": fmean(list(filter(math.isfinite, values)) or [math.nan]),
        "values": values,
        "diverged": sum(outcome.diverged for outcome, _ in runs),
        "seconds": median(outcome.seconds for outcome, _ in runs),
        "runs": [str(place) for _, place in runs],
    }
