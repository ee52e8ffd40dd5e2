"""The runs of a study: each is made once, kept under the hash of what decides it, and scored."""

import hashlib
import importlib.util
import json
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from filelock import FileLock
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer

from lightning_tricks.callbacks.base import Stateful
from lightning_tricks.core.finite import first_non_finite
from lightning_tricks.core.metrics import choose_metric, monitored
from lightning_tricks.data.folders import find_files
from lightning_tricks.storage.checkpoints import Config
from lightning_tricks.storage.files import write_json
from lightning_tricks.storage.paths import absolute, is_remote
from lightning_tricks.storage.run_folder import RunFolder

# Trainer settings that cannot change a result.
COSMETIC = "default_root_dir", "enable_progress_bar", "enable_model_summary", "logger"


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
    """Times a run, and notes whether it ended because its weights were no longer finite."""

    def __init__(self) -> None:
        self.outcome = Outcome({}, 0.0, False, None)
        self._since: float | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        monitor: Any = monitored(pl_module, trainer.checkpoint_callbacks)
        self.outcome.monitor = monitor and list(monitor)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._since = time.perf_counter()

    def _tick(self) -> None:
        if self._since is not None:
            self.outcome.seconds += time.perf_counter() - self._since
            self._since = time.perf_counter()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._tick()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, error: BaseException
    ) -> None:
        is_spoilt = first_non_finite(pl_module) is not None
        self.outcome.diverged = is_spoilt or isinstance(error, FloatingPointError)

    def saved_state(self) -> dict[str, Any]:
        return {"seconds": self.outcome.seconds}

    def restore_state(self, state: dict[str, Any]) -> None:
        self.outcome.seconds = state["seconds"]


def fingerprint(config: Config) -> str:
    """Hash a config with the files and the users' own modules that it names."""
    trainer = {key: value for key, value in config["trainer"].items() if key not in COSMETIC}
    decisive = config | {"trainer": trainer}
    outputs = str(absolute(config["trainer"]["default_root_dir"]))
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
    with nullcontext() if is_remote(folder) else FileLock(folder / ".study.lock"):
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
        if (summary := RunFolder(folder).summary).exists():
            outcome.metrics = json.loads(summary.read_text(encoding="utf-8"))
        outcome.diverged |= any("loss" in k and v is None for k, v in outcome.metrics.items())
        write_json(saved, vars(outcome))
    return Outcome(**json.loads(saved.read_text(encoding="utf-8")))


def judged_metric(outcome: Outcome, metric: str | None, mode: str | None) -> tuple[str, str]:
    """Return the metric to judge by, and whether its `min` or its `max` is best."""
    if metric:
        outcome.value(metric)
    logged = outcome.metrics.keys() - {"seconds"}
    return choose_metric(sorted(logged), metric, mode, outcome.monitor)


def study_folder(runner: Runner, config: Config, kind: str) -> Path:
    return absolute(config["trainer"]["default_root_dir"]) / f"{runner.name}-{kind}"
