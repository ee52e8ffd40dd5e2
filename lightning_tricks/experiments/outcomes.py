"""The runs of a study: each is made once, kept under the hash of what decides it, and scored."""

import hashlib
import importlib.util
import json
import math
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from filelock import FileLock
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer

from lightning_tricks.callbacks.base import Stateful
from lightning_tricks.data.folders import find_files
from lightning_tricks.storage.files import write_json
from lightning_tricks.tasks.task import Task

Config = dict[str, Any]
# Trainer settings that cannot change a result.
COSMETIC = "default_root_dir", "enable_progress_bar", "enable_model_summary", "logger"
LOWER_IS_BETTER = re.compile(r"loss|err|nll|ece|frechet|fid|kid|mse|mae|perplexity|distance")
HIGHER_IS_BETTER = re.compile(r"acc|map|f1|auc|iou|dice|precision|recall|reward|r2|psnr|ssim")
CHECK_EVERY_N_STEPS = 50


class Built(NamedTuple):
    model: LightningModule
    data: LightningDataModule | None
    trainer_options: dict[str, Any]


class Runner(Protocol):
    """Turns a base config and overlays into runs. The command line has the one that exists."""

    name: str

    def resolve(self, overlay: Sequence[str] = ()) -> Config: ...

    def build(self, config: Config) -> Built: ...

    def fit(self, config: Config, folder: Path, callbacks: Sequence[Callback]) -> None: ...


@dataclass
class Outcome:
    """A run's last metrics, its seconds from the first step on, and the metric that it names."""

    metrics: dict[str, float | None]
    seconds: float
    diverged: bool
    monitor: list[str] | None

    def value(self, metric: str) -> float:
        value = self.metrics.get(metric)
        if metric not in self.metrics and not self.diverged:
            raise ValueError(f"A run did not log {metric}. Choose --metric from {[*self.metrics]}.")
        return math.nan if value is None else value


class Referee(Stateful):
    """Times a run, and stops it once its weights are no longer finite."""

    def __init__(self) -> None:
        self.outcome = Outcome({}, 0.0, False, None)
        self._since: float | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        best: Any = trainer.checkpoint_callback
        if isinstance(pl_module, Task):
            self.outcome.monitor = [pl_module.monitor, pl_module.monitor_mode]
        elif getattr(best, "monitor", None):
            self.outcome.monitor = [best.monitor, best.mode]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._since = time.perf_counter()

    def _tick(self) -> None:
        if self._since is not None:
            self.outcome.seconds += time.perf_counter() - self._since
            self._since = time.perf_counter()

    def check(self, pl_module: LightningModule) -> bool:
        self.outcome.diverged |= not all(map(_finite, pl_module.parameters()))
        return self.outcome.diverged

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._tick()
        if trainer.global_step % CHECK_EVERY_N_STEPS == 0 and self.check(pl_module):
            trainer.should_stop = True

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.check(pl_module)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, error: BaseException
    ) -> None:
        self.check(pl_module)
        self.outcome.diverged |= isinstance(error, FloatingPointError)

    def saved_state(self) -> dict[str, Any]:
        return {"seconds": self.outcome.seconds}

    def restore_state(self, state: dict[str, Any]) -> None:
        self.outcome.seconds = state["seconds"]


def _finite(parameter: torch.Tensor) -> bool:
    return bool(parameter.isfinite().all())


def fingerprint(config: Config) -> str:
    """Hash a config with the files and the users' own modules that it names."""
    trainer = {key: value for key, value in config["trainer"].items() if key not in COSMETIC}
    decisive = config | {"trainer": trainer}
    outputs = str(Path(config["trainer"].get("default_root_dir") or "runs").resolve())
    stamps = [_stamp(key, text, outputs) for key, text in _texts("", decisive)]
    described = json.dumps([decisive, stamps], sort_keys=True)
    return hashlib.sha256(described.encode()).hexdigest()[:12]


def _texts(key: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict):
        for name in sorted(value):
            yield from _texts(name, value[name])
    elif isinstance(value, list):
        for item in value:
            yield from _texts(key, item)


@cache
def _stamp(key: str, text: str, outputs: str) -> str:
    if key == "class_path":
        spec = importlib.util.find_spec(text.rpartition(".")[0].partition(".")[0])
        if (
            spec is None
            or "site-packages" in (spec.origin or "")
            or spec.name == "lightning_tricks"
        ):
            return ""
        places = spec.submodule_search_locations
        files = (
            [f for p in places for f in Path(p).rglob("*.py")]
            if places
            else [Path(spec.origin or "")]
        )
        return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()
    if key in ("dirpath", "download_dir", "save_dir") or not text or "\n" in text:
        return ""
    if not (path := Path(text).expanduser().resolve()).exists():
        return ""
    paths = (
        [p for p in find_files(path) if not p.startswith(outputs)] if path.is_dir() else [str(path)]
    )
    stats = [(name, (stat := Path(name).stat()).st_size, stat.st_mtime_ns) for name in paths]
    return hashlib.sha256(repr(stats).encode()).hexdigest()


def forget_files() -> None:
    """Make the next fingerprints look at the disk again."""
    _stamp.cache_clear()


def run_once(
    runner: Runner, config: Config, study: Path, callbacks: Sequence[Callback] = ()
) -> tuple[Outcome, Path]:
    """Return a config's outcome and folder. An earlier run of it is read, or else continued."""
    folder = study / f"seed_{config['seed_everything']}_{fingerprint(config)}"
    folder.mkdir(parents=True, exist_ok=True)
    # Another study may be at work on the same run.
    with FileLock(folder / ".study.lock"):
        return _outcome(runner, config, folder, callbacks), folder


def _outcome(
    runner: Runner, config: Config, folder: Path, callbacks: Sequence[Callback]
) -> Outcome:
    if not (saved := folder / "outcome.json").exists():
        referee = Referee()
        try:
            runner.fit(config, folder, [referee, *callbacks])
        except (ArithmeticError, RuntimeError, ValueError):
            # Weights that are not finite break metrics and plots in many ways.
            if not referee.outcome.diverged:
                raise
        outcome = referee.outcome
        if (summary := folder / "summary.json").exists():
            outcome.metrics = json.loads(summary.read_text(encoding="utf-8"))
        outcome.diverged |= any("loss" in k and v is None for k, v in outcome.metrics.items())
        write_json(saved, vars(outcome))
    return Outcome(**json.loads(saved.read_text(encoding="utf-8")))


def choose_metric(outcome: Outcome, metric: str | None, mode: str | None) -> tuple[str, str]:
    """Return the metric to judge by, and whether its `min` or its `max` is best."""
    if metric is None and outcome.monitor:
        metric = outcome.monitor[0]
    validated = [name for name in outcome.metrics if name.lower().startswith("val")]
    patterns = "acc", "loss", ""
    ranked = ([name for name in validated if pattern in name.lower()] for pattern in patterns)
    if metric is None and len(best := next(filter(None, ranked), [])) == 1:
        metric = best[0]
    if metric is None:
        raise ValueError(f"Choose what to judge by with --metric, from {[*outcome.metrics]}.")
    outcome.value(metric)
    if mode is None and outcome.monitor and outcome.monitor[0] == metric:
        mode = outcome.monitor[1]
    lower, higher = (bool(p.search(metric.lower())) for p in (LOWER_IS_BETTER, HIGHER_IS_BETTER))
    if mode is None and lower == higher:
        raise ValueError(f"Is more of {metric} better? Say so with --mode max or --mode min.")
    return metric, mode or ("min" if lower else "max")


def study_folder(runner: Runner, config: Config, kind: str) -> Path:
    root = Path(config["trainer"].get("default_root_dir") or "runs").expanduser()
    return root.resolve() / f"{runner.name}-{kind}"
