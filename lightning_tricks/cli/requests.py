"""From the arguments of `fit`, `validate`, `test` or `predict` to a config, and on to a launch."""

import hashlib
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import seed_everything

from lightning_tricks.cli.arguments import SHIPPED, flag_values, take_flag, with_config_paths
from lightning_tricks.cli.config_parser import ConfigParser
from lightning_tricks.cli.config_texts import named_classes
from lightning_tricks.cli.masking import Mask
from lightning_tricks.runs.building import DataCache, StoredBuilder, build_new, build_stored
from lightning_tricks.runs.folders import (
    DEFAULT_ROOT,
    continued_folder,
    job_mark,
    name_of,
    new_folder,
    requeued_checkpoint,
    run_of,
)
from lightning_tricks.runs.inheriting import SECTION_TYPES, Inheritance, inherit, warn_of_left_out
from lightning_tricks.runs.launch import Launch
from lightning_tricks.runs.outward import parted
from lightning_tricks.runs.overrides import changes, refuse_overruled
from lightning_tricks.runs.preparation import refusing_unknown_split
from lightning_tricks.storage.checkpoints import Checkpoint, Config
from lightning_tricks.storage.reading import unmarked
from lightning_tricks.storage.run_folder import RunFolder
from lightning_tricks.storage.trust import Trust, names_in


def run_name(args: Sequence[str]) -> str:
    """Name a run after its first config: `nf_resnet-small` for `nf_resnet/small`."""
    configs = flag_values(args, "--config")
    if not configs or configs[0].startswith("{"):
        return "run"
    path = Path(configs[0]).resolve()
    if path.is_relative_to(SHIPPED.resolve()):
        return f"{path.parent.name}-{path.stem}"
    folder = run_of(path)
    return name_of(folder) if folder and path == folder.config else path.stem


@dataclass
class Request:
    """What a command line asks for.

    Attributes:
        parser: Has parsed it, and knows the command.
        config: The run's config, with the flags laid over the checkpoint's.
        args: The arguments, with each config as `--config=<path>`.
        options: The command's own flags, such as `input`.
        checkpoint: What `--ckpt_path` names, or what a requeued job left.
        stored: The checkpoint's config alone, as far as it is complete.
        trust: What may be built from `config`.
        folder: The run that a resume goes on in.
    """

    parser: ConfigParser
    config: Config
    args: Sequence[str] = ()
    options: dict[str, Any] = field(default_factory=dict)
    checkpoint: Checkpoint | None = None
    stored: Config = field(default_factory=dict)
    trust: Trust = field(default_factory=Trust)
    folder: RunFolder | None = None
    is_seed_known: bool = field(default=True, init=False)

    @property
    def mark(self) -> str | None:
        return _mark(self.args)

    def launch(self, cache: DataCache | None = None) -> Launch:
        """Seed the generators, and build the model and the data."""
        config = self.config
        if "model" not in config and self.checkpoint:
            raise ValueError(
                f"{self.checkpoint.path} does not say what it holds. Give --model or --config."
            )
        if "model" not in config:
            raise ValueError("Name a model, with --config or --model, or give a --ckpt_path.")
        self.is_seed_known = config["seed_everything"] is not True
        if (seed := config["seed_everything"]) is not False:
            config["seed_everything"] = seed_everything(
                None if seed is True else seed, workers=True
            )
        typed = dict(changes({}, config))
        if self.checkpoint is None:
            launch = Launch(
                self.parser.command, config, self.parser, *build_new(config, self.parser, cache)
            )
        else:
            launch = self._stored_launch(self.checkpoint)
        self._refuse_what_the_data_decides(typed)
        return launch

    def _stored_launch(self, checkpoint: Checkpoint) -> Launch:
        config = self.config
        builder = StoredBuilder(checkpoint, self.trust)
        relink = any(self.stored.get(section) != config.get(section) for section in SECTION_TYPES)
        model, data = build_stored(config, builder, relink)
        refuse_overruled(self.stored, config, model, builder, self.parser.command == "fit")
        changed = tuple(
            flag for flag, _ in changes(self.stored, {key: config[key] for key in self.stored})
        )
        return Launch(self.parser.command, config, builder, model, data, checkpoint, changed)

    def _refuse_what_the_data_decides(self, typed: dict[str, Any]) -> None:
        flags = {
            arg.partition("=")[0].removeprefix("--").replace(".init_args", "") for arg in self.args
        }
        for flag, value in changes({}, self.config):
            sized = flag.endswith(("num_classes", "channels", "in_chans", "resolution"))
            if flag in flags and sized and typed.get(flag, value) != value:
                raise ValueError(
                    f"--{flag} has no effect: it must be {value} to fit the data. Leave it out."
                )

    def guarded_split(self, data: Any) -> AbstractContextManager[None]:
        """Refuse data that splits at random, where the checkpoint's seed is unknown."""
        is_unknown = self.checkpoint and not self.is_seed_known and self.parser.command != "predict"
        return refusing_unknown_split(data) if is_unknown else nullcontext()

    def claim_folder(self) -> RunFolder | None:
        """Return the folder that the command writes to, if it has one."""
        settings = self.config["trainer"]
        root = settings["default_root_dir"]
        settings["default_root_dir"] = root or DEFAULT_ROOT
        if self.parser.command == "predict" or settings["fast_dev_run"] or settings["barebones"]:
            return None
        source = self.checkpoint.path if self.checkpoint else None
        return self.folder or new_folder(self.parser.command, run_name(self.args), root, source)


def read_request(command: str, args: Sequence[str]) -> Request:
    """Parse a command line. With a checkpoint, its flags overlay the checkpoint's config."""
    parser = ConfigParser(command)
    args = with_config_paths(args)
    paths = flag_values(args, "--ckpt_path")
    if paths:
        return _over_checkpoint(parser, args, Checkpoint.read(paths[-1]))
    config, options = parser.parse(args)
    if options["ckpt_path"]:
        return _over_checkpoint(parser, args, Checkpoint.read(options["ckpt_path"]))
    return Request(parser, config, args, options)


def resumed_after_requeue(request: Request) -> Request:
    """Continue from the newest checkpoint of this very command, if SLURM has restarted its job."""
    path = requeued_checkpoint(request.config["trainer"]["default_root_dir"], request.mark)
    if path is None:
        return request
    return _over_checkpoint(
        request.parser, request.args, Checkpoint.read(path), RunFolder.around(path)
    )


def _mark(args: Sequence[str]) -> str | None:
    own = take_flag(args, "--ckpt_path")[1]
    return job_mark(hashlib.sha256(repr(own).encode()).hexdigest()[:8])


def _over_checkpoint(
    parser: ConfigParser,
    args: Sequence[str],
    checkpoint: Checkpoint,
    folder: RunFolder | None = None,
) -> Request:
    training = parser.command == "fit"
    if training:
        _require_resumable(checkpoint)
        roots = flag_values(args, "--trainer.default_root_dir")
        folder = folder or continued_folder(checkpoint.path, roots[-1] if roots else None)
    heir = inherit(checkpoint, Trust.of(names=named_classes(args)), training, folder is not None)
    flags = take_flag(args, "--ckpt_path")[1]
    touched = [section for section in SECTION_TYPES if _touches(flags, section)]
    _require_missing(heir, flags, checkpoint)

    # What no flag can change need not pass the parser at all.
    untouched = {
        key: heir.config[key]
        for key in SECTION_TYPES.keys() & heir.config.keys()
        if key not in touched
    }
    mask = Mask()
    base = mask.hide({key: value for key, value in heir.config.items() if key not in untouched})
    described = [*heir.config, *heir.refused]
    merged, options = parser.parse(
        [arg for arg in flags if arg != "--print_config"], base, described
    )
    for section, refusal in heir.refused.items():
        if section not in merged:
            raise refusal
    alone = merged if not flags else parser.parse([], _complete(base, heir), described)[0]

    config = mask.reveal(merged) | unmarked(untouched)
    stored = {
        key: value
        for key, value in (mask.reveal(alone) | unmarked(untouched)).items()
        if key in heir.config
    }
    if folder and not config["trainer"]["default_root_dir"]:
        config["trainer"]["default_root_dir"] = heir.root
    if "--print_config" in flags:
        print(yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
        sys.exit()
    # The stored names were checked above, and the others are the user's.
    trust = Trust.of(names=names_in(merged) | set(named_classes(args)))
    given_again = parted(config, trust).outward
    warn_of_left_out(checkpoint, [flag for flag in heir.left_out if flag not in given_again])
    return Request(parser, config, args, options, checkpoint, stored, trust, folder)


def _touches(flags: Sequence[str], section: str) -> bool:
    return any(arg.startswith(("--config", f"--{section}")) for arg in flags)


def _complete(base: Config, heir: Inheritance) -> Config:
    """Leave out the sections that do not parse without the command line's help."""
    partial = {flag.partition(".")[0] for flag in heir.missing}
    return {key: value for key, value in base.items() if key not in partial}


def _require_resumable(checkpoint: Checkpoint) -> None:
    if not checkpoint.can_resume:
        raise ValueError(
            f"{checkpoint.path} holds only weights, so training cannot resume from it."
        )
    if checkpoint.unopened:
        raise ValueError(
            f"{checkpoint.path} holds pickled objects under {', '.join(checkpoint.unopened)}, "
            "which are never run. Resume it in Python, with weights_only=False, if you trust it."
        )


def _require_missing(heir: Inheritance, flags: Sequence[str], checkpoint: Checkpoint) -> None:
    """Raise unless the command line makes up for what a checkpoint could not store."""
    for key in heir.missing:
        if not (flag_values(flags, f"--{key}") or flag_values(flags, "--config")):
            raise ValueError(f"{checkpoint.path} could not store {key}. Give it with --{key}.")
