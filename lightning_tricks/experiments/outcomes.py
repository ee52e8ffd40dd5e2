"""What the studies of configs ask of the command line, which can parse and build them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from lightning.pytorch import Callback, LightningDataModule, LightningModule

from lightning_tricks.storage.checkpoints import Config
from lightning_tricks.storage.paths import absolute


class Built(NamedTuple):
    model: LightningModule
    data: LightningDataModule | None
    trainer_options: dict[str, Any]


class Runner(Protocol):
    """Turns a base config and overlays into runs. The command line has the one that exists."""

    name: str

    def resolve(self, overlay: Sequence[str] = ()) -> Config: ...

    def build(self, config: Config) -> Built: ...

    def callbacks(self, descriptions: list[Config]) -> list[Callback]: ...

    def fit(
        self, config: Config, folder: Path, callbacks: Sequence[Callback], resumed: Path | None
    ) -> None: ...


def study_folder(runner: Runner, config: Config, kind: str) -> Path:
    return absolute(config["trainer"]["default_root_dir"]) / f"{runner.name}-{kind}"
