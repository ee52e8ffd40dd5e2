"""`ablate`. Without a script, every flag that it does not know goes to `fit`."""

from argparse import Namespace
from functools import partial
from pathlib import Path

from lightning_tricks.cli.runner import ConfigRunner
from lightning_tricks.cli.variants import config_flags, script_variant
from lightning_tricks.experiments.ablate.conducting import conduct
from lightning_tricks.experiments.ablate.result import Study
from lightning_tricks.experiments.ablate.rounds import MAX_SEEDS, Design
from lightning_tricks.experiments.ablate.suggestions import config_lines, python_lines
from lightning_tricks.experiments.engine.config import ConfigSubject
from lightning_tricks.experiments.engine.script import ScriptSubject
from lightning_tricks.experiments.engine.trainings import Trainings
from lightning_tricks.experiments.outcomes import study_folder
from lightning_tricks.reporting.panels import log_study_table
from lightning_tricks.runs.folders import DEFAULT_ROOT
from lightning_tricks.runs.outputs import refuse_precious, require_free
from lightning_tricks.runs.tracking import logger_configs
from lightning_tricks.storage.checkpoints import Config
from lightning_tricks.storage.paths import absolute

tell = partial(print, flush=True)


def subject_of(options: Namespace, kind: str) -> tuple[ScriptSubject | ConfigSubject, Path]:
    """Return what a study's options name, and the study's folder."""
    subject: ScriptSubject | ConfigSubject
    if options.script is None:
        subject = ConfigSubject(ConfigRunner(options.fit_args))
        folder = study_folder(subject.runner, subject.config, kind)
    elif options.fit_args:
        raise ValueError(
            f"{options.fit_args[0]} is no flag of {kind}. The script's own arguments go inside the "
            "quotes of --script, or of a --variant."
        )
    else:
        subject = ScriptSubject(options.script)
        folder = absolute(DEFAULT_ROOT) / f"{subject.name}-{kind}"
    return subject, absolute(options.folder or folder)


def ablate(options: Namespace) -> None:
    if options.output:
        refuse_precious(options.output)
        require_free(options.output.with_suffix(".png"))
    if options.seeds and options.max_seeds:
        raise ValueError("--seeds fixes the number of seeds, so leave out --max_seeds.")
    budget = MAX_SEEDS if options.max_seeds is None else options.max_seeds
    design = Design(options.margin, options.seeds, budget, options.same_samples)
    subject, folder = subject_of(options, "ablate")
    texts = dict.fromkeys(text.strip() for text in options.variant)
    if isinstance(subject, ScriptSubject):
        variants = [script_variant(subject, text) for text in texts]
    else:
        variants = [subject.variant(text, config_flags(text)) for text in texts]
    trainings = Trainings(
        subject,
        folder,
        options.metric,
        options.mode,
        options.weights,
        options.workers,
        None if options.slurm is None else _sbatch_options(options.slurm),
        options.max_time,
        tell=tell,
    )
    study = conduct(trainings, variants, design, python_lines if options.script else config_lines)
    print(f"\n{study}")
    output = options.output or folder / "ablation.json"
    print(f"\nWrote {output} and {study.write(output)}")
    if isinstance(subject, ConfigSubject):
        _log_to_wandb(study, subject.config, folder)


def _sbatch_options(pairs: list[str]) -> dict[str, str]:
    if wrong := [pair for pair in pairs if "=" not in pair]:
        raise ValueError(f"--slurm takes KEY=VALUE, such as partition=gpu, not {wrong[0]}.")
    return dict(pair.split("=", 1) for pair in pairs)


def _log_to_wandb(study: Study, config: Config, folder: Path) -> None:
    for logger in logger_configs(config["trainer"]["logger"], "WandbLogger"):
        arguments = logger["init_args"] | logger.get("dict_kwargs", {})
        place = {key: arguments.get(key) for key in ("project", "entity")}
        group = arguments.get("group") or folder.name
        mode = "offline" if arguments["offline"] else None
        rows = [study.base, *study.variants]
        log_study_table("ablate", rows, **place, group=group, mode=mode, folder=folder)
