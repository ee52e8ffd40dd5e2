"""A checkpoint file: the one way to open it, and what it says of its run."""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from lightning_tricks.storage.allocation import TooLargeError, build_within, omits_weights_by_design
from lightning_tricks.storage.formats import (
    ARGUMENT_KEYS,
    AVERAGED_KEY,
    CLASSES_KEY,
    CONFIG_KEY,
    FORMAT_KEY,
    PRECISION_KEY,
    require_known_version,
    weight_records,
)
from lightning_tricks.storage.migrations import migrate
from lightning_tricks.storage.paths import PathLike, as_path, is_remote
from lightning_tricks.storage.reading import Reader
from lightning_tricks.storage.run_folder import RunFolder
from lightning_tricks.storage.specs import UNSAVED
from lightning_tricks.storage.torch_files import Unopened, leaves, read_torch_file
from lightning_tricks.storage.trust import Trust
from lightning_tricks.storage.weight_files import put_weights, require_fit

Config = dict[str, Any]
MAPPINGS = "state_dict", "callbacks", CONFIG_KEY, CLASSES_KEY
# No size in a small network's arguments, such as a longest sequence, comes near this.
SPARE_SIZE = 2**20
MAX_VALUES, MAX_DEPTH = 1_000_000, 50


@dataclass(frozen=True)
class Checkpoint:
    """The content of any Lightning checkpoint, in the current format.

    Attributes:
        path: The file. For a stream it only serves in messages.
        content: What Lightning saved. Tensors are read when they are used.
        size: The file's bytes.
    """

    path: Path
    content: dict[str, Any]
    size: int

    @classmethod
    def read(cls, source: PathLike | IO[bytes], mapped: bool = True) -> "Checkpoint":
        """Open a file, or a run folder's last checkpoint. A `mapped` file must stay in place."""
        file: Any = source if hasattr(source, "read") else as_path(source)
        if not hasattr(file, "read") and file.is_dir():
            file = RunFolder(file).default_checkpoint()
        content, size = read_torch_file(file, mapped)
        path = Path(str(getattr(file, "name", "checkpoint"))) if hasattr(file, "read") else file
        if "state_dict" not in content:
            raise ValueError(f"{path} is not a Lightning checkpoint: it has no state_dict.")
        if not all(isinstance(content.get(key, {}), dict) for key in MAPPINGS):
            raise ValueError(f"{path} is not laid out as a Lightning checkpoint.")
        for key in ARGUMENT_KEYS.values():
            if not isinstance(content.get(key, {}), dict):
                del content[key]
        require_known_version(content.get(FORMAT_KEY, 0))
        if not _is_modest([content.get(key) for key in (CONFIG_KEY, *ARGUMENT_KEYS.values())]):
            raise ValueError(f"{path} has a config that is larger or deeper than any real one.")
        dated = file is path and not is_remote(path)
        migrate(content, path.stat().st_mtime if dated else None)
        return cls(path, content, size)

    @property
    def weights(self) -> dict[str, Any]:
        return self.content["state_dict"]

    @property
    def can_resume(self) -> bool:
        return "optimizer_states" in self.content

    @property
    def unopened(self) -> list[str]:
        """The entries, hyperparameters aside, with pickled objects that were left unread."""
        return [
            key
            for key, value in self.content.items()
            if "hparams" not in str(key) and key not in ARGUMENT_KEYS.values()
            if any(leaf is Unopened or isinstance(leaf, Unopened) for leaf in leaves(value))
        ]

    @property
    def is_assumed_raw(self) -> bool:
        """Whether it holds only weights, from a Trainer in which none of our code took note."""
        return not self.content.keys() & {"callbacks", AVERAGED_KEY, FORMAT_KEY}

    @property
    def averaged(self) -> list[str] | None:
        """The labels of the averages in `weights`, or None if the file does not say."""
        if "callbacks" in self.content:
            records = weight_records(self.content)
            return [label for label, state in records.items() if "raw" in state]
        if self.is_assumed_raw:
            return []
        labels = self.content.get(AVERAGED_KEY)
        return [str(label) for label in labels] if isinstance(labels, list) else None

    @property
    def precision(self) -> Any:
        """The precision of the run, or None if the file does not say."""
        trainer = self.config.get("trainer")
        configured = trainer.get("precision") if isinstance(trainer, dict) else None
        precision = self.content.get(PRECISION_KEY) or configured
        return precision if isinstance(precision, str | int) else None

    @property
    def seed(self) -> int | None:
        """The run's `seed_everything`. Lightning's own command leaves it in `config.yaml`."""
        seed = self.config.get("seed_everything")
        beside = RunFolder.around(self.path).config
        if CONFIG_KEY not in self.content and beside.is_file():
            with beside.open("rb") as file:
                noted = re.match(
                    rb"# lightning.pytorch==.*\nseed_everything: (\d+)\s", file.read(200)
                )
            seed = int(noted[1]) if noted else None
        return seed if type(seed) is int and 0 <= seed < 2**32 else None

    @property
    def monitor(self) -> tuple[str, str | None] | None:
        """The metric and mode by which the run's `ModelCheckpoint` kept its best."""
        for key, state in self.content.get("callbacks", {}).items():
            if isinstance(state, dict) and isinstance(metric := state.get("monitor"), str):
                mode = re.search(r"'mode': '(min|max)'", str(key))
                return metric, mode[1] if mode else None
        return None

    @property
    def config(self) -> Config:
        """The run's config, unchecked. A run from Python has at most its `model` and `data`."""
        if CONFIG_KEY in self.content:
            return dict(self.content[CONFIG_KEY])
        return {
            section: {"class_path": path, "init_args": self.arguments(section)}
            for section in ARGUMENT_KEYS
            if (path := self.class_path(section))
        }

    def class_path(self, section: str) -> Any:
        # LightningCLI notes the class among the hyperparameters.
        noted = self.content.get(ARGUMENT_KEYS[section], {}).get("_class_path")
        return self.content.get(CLASSES_KEY, {}).get(section) or noted

    def arguments(self, section: str) -> dict[str, Any]:
        saved = self.content.get(ARGUMENT_KEYS[section], {})
        return {name: value for name, value in saved.items() if not str(name).startswith("_")}

    def unsaved(self, section: str) -> list[str]:
        """Name the arguments that had no plain form, such as a lambda."""
        if CONFIG_KEY in self.content:
            return []
        names = self.content.get(ARGUMENT_KEYS[section], {}).get(UNSAVED)
        return [str(name) for name in names] if isinstance(names, list) else []

    def restore_module(self, module: Any, strict: bool = True) -> dict[str, Any]:
        """Load a LightningModule as Lightning would, and return the weights that it got."""
        content = self.content | {"state_dict": copy.copy(self.weights)}
        module.configure_model()
        if self.weights.keys() - module.state_dict().keys():
            # A `setup` that needs a Trainer leaves its layers out, which the check below names.
            with suppress(RuntimeError):
                module.setup("validate")
        module.on_load_checkpoint(content)
        weights = content["state_dict"]
        require_fit(module.state_dict(), weights, self.path, strict and module.strict_loading)
        put_weights(module, weights)
        return weights

    def restore_data(self, data: Any) -> None:
        """Give a DataModule its state, which Lightning files under the name of its class."""
        names = [base.__qualname__ for base in type(data).__mro__]
        names.append(str(self.class_path("data")).rpartition(".")[2])
        if state := next((self.content[name] for name in names if name in self.content), None):
            with self.blamed():
                data.load_state_dict(state)

    def reader(self, trust: Trust) -> Reader:
        return Reader(trust, largest_size=self.size + SPARE_SIZE)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Name this file in the error of a description that is refused or does not build."""
        try:
            yield
        except TooLargeError:
            raise ValueError(
                f"{self.path} does not fit this model, which is far larger than its tensors."
            ) from None
        except (ArithmeticError, AssertionError, LookupError, RuntimeError) as error:
            raise ValueError(f"Cannot open {self.path}: {error!r}") from error
        except (AttributeError, TypeError, ValueError) as error:
            raise ValueError(f"Cannot open {self.path}: {error}") from error

    def build(self, build: Callable[[], Any], reader: Reader) -> Any:
        """Call a constructor that `reader` has checked, in the memory that the file justifies."""
        try:
            return build_within(build, self.size, len(self.weights))
        except TooLargeError:
            if not (reader.met_users_code and omits_weights_by_design(build, self.weights)):
                raise
        return build()


def _is_modest(description: Any) -> bool:
    """Count values as a copy would hold them. A small file can repeat one list endlessly."""
    level = [description]
    values = 0
    for _ in range(MAX_DEPTH):
        containers = [item for item in level if isinstance(item, dict | list | tuple | set)]
        values += sum(map(len, containers))
        if values > MAX_VALUES or not containers:
            return not containers
        level = [
            item
            for container in containers
            for item in (container.values() if isinstance(container, dict) else container)
        ]
    return False
