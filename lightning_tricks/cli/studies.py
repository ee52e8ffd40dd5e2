"""`ablate`, `tune` and `doctor`. Every flag that they do not know goes to `fit`."""

import sys
import textwrap
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

from lightning_tricks.cli.arguments import config_path
from lightning_tricks.cli.runner import ConfigRunner
from lightning_tricks.experiments.outcomes import study_folder
from lightning_tricks.reporting.panels import log_study_table
from lightning_tricks.reporting.tables import markdown_table
from lightning_tricks.runs.outputs import refuse_precious, require_free
from lightning_tricks.runs.tracking import logger_configs
from lightning_tricks.storage.files import claim_folder, write_json, write_text
from lightning_tricks.storage.run_folder import RunFolder

tell = partial(print, flush=True)


def _variant_flags(variant: str) -> list[str]:
    if Path(variant).is_file():
        return [f"--config={variant}"]
    parts = variant.split(" + ") if "=" in variant else variant.replace(" ", "").split("+")
    return [
        f"--{p.removeprefix('--')}" if "=" in p else f"--config={config_path(p)}" for p in parts
    ]


def ablate(options: Namespace) -> None:
    from lightning_tricks.experiments.ablate import ablate

    if options.output:
        refuse_precious(options.output)
        require_free(options.output.with_suffix(".png"))
    overlays = {variant: _variant_flags(variant) for variant in options.variant}
    runner = ConfigRunner(options.fit_args)
    study = ablate(runner, overlays, options.seeds, options.metric, options.mode, tell)
    print(f"\n{study.metric} over {options.seeds} seeds. The intervals hold together at 95%.\n")
    rows = [["variant", "mean", "difference", "interval", "ahead", "time", "verdict"]]
    print(markdown_table([*rows, *map(_cells, [study.base, *study.variants])]))
    output = options.output or study.folder / "ablation.json"
    print(f"\nWrote {output} and {study.write(output)}")
    for logger in logger_configs(runner.resolve()["trainer"]["logger"], "WandbLogger"):
        arguments = logger["init_args"] | logger.get("dict_kwargs", {})
        place = {key: arguments.get(key) for key in ("project", "entity")}
        group = arguments.get("group") or study.folder.name
        mode = "offline" if arguments["offline"] else None
        results = [study.base, *study.variants]
        log_study_table("ablate", results, **place, group=group, mode=mode, folder=study.folder)


def _cells(row: dict[str, Any]) -> list[str]:
    diverged = f" ({row['diverged']} diverged)" * bool(row["diverged"])
    cells = [row["name"], f"{row['mean']:.4g}"]
    if "verdict" not in row:
        return [*cells, "", "", "", f"{row['seconds']:.1f} s", diverged.strip()]
    cells += [f"{row['difference']:+.3g}", f"[{row['low']:+.3g}, {row['high']:+.3g}]"]
    cells.append(f"{row['seeds_ahead']} of {len(row['values'])}")
    return [*cells, f"{row['time_ratio']:.2f}x", row["verdict"] + diverged]


def tune(options: Namespace) -> None:
    from lightning_tricks.experiments.tune import Search, parse_space

    if options.output:
        refuse_precious(options.output)
    space = parse_space(options.search)
    search = Search(
        ConfigRunner(options.fit_args), space, options.sampler, options.metric, options.mode
    )
    search.run(options.trials, not options.no_pruning, tell)
    settings, value = search.best()
    write_text(output := options.output or search.folder / "best.yaml", search.best_yaml())
    print(f"\nBest {search.metric}: {value:.4g}, against the base's {search.base_value:.4g}, with")
    print(*(f"  --{key} {setting}" for key, setting in settings.items()), sep="\n")
    print(f"Wrote {output}. The best of many runs is flattered by luck: confirm it with ablate.")


def doctor(options: Namespace) -> None:
    from lightning_tricks.experiments.doctor.examination import examine

    runner = ConfigRunner(options.fit_args)
    config = runner.resolve()
    folder, findings = claim_folder(study_folder(runner, config, "doctor"), "version_"), []
    for finding in examine(runner, config, RunFolder(folder).figures):
        findings.append(finding)
        text = textwrap.indent(finding.message, " " * 24).lstrip()
        tell(f"{finding.status.upper():<6}{finding.check:<18}{text}")
    write_json(folder / "doctor.json", [finding._asdict() for finding in findings])
    print(f"\nWrote {folder / 'doctor.json'}, and figures beside it.")
    if faults := [finding.check for finding in findings if finding.status == "fault"]:
        sys.exit(f"Found {len(faults)} fault(s): {', '.join(faults)}.")
