import copy
import enum
import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Literal

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonargparse import ArgumentParser
from torch import nn

from lightning_tricks import Run
from lightning_tricks.cli import main
from lightning_tricks.storage.reading import Reader
from lightning_tricks.storage.trust import Trust
from tests.fixtures import FOLDERS


class Colour(enum.Enum):
    RED = "r"


@dataclass
class Sizes:
    side: tuple[int, int] = (1, 2)


class Typed(nn.Module):
    def __init__(
        self,
        colour: Colour,
        sizes: Sizes,
        folder: Path,
        wait: timedelta,
        kind: Literal["a", "b"],
        table: dict[str, tuple[int, ...]],
        layer: nn.Module,
        factory: Callable[[int], nn.Module],
        cls: type[nn.Module],
        function: Callable[[torch.Tensor], torch.Tensor],
        dtype: torch.dtype,
        note: str | None,
    ):
        super().__init__()
        self.seen = (
            colour,
            sizes,
            folder,
            wait,
            kind,
            table,
            repr(layer),
            repr(factory(3)),
            cls,
            function,
            dtype,
            note,
        )


def test_every_kind_of_argument_is_built_as_lightnings_parser_builds_it():
    arguments = {
        "colour": "RED",
        "sizes": {"side": [3, 4]},
        "folder": "a/b",
        "wait": "1:00:00",
        "kind": "b",
        "table": {"x y": [1, 2]},
        "layer": {"class_path": "torch.nn.Dropout", "init_args": {"p": 0.25}},
        "factory": {"class_path": "torch.nn.BatchNorm1d", "init_args": {"eps": 0.5}},
        "cls": "torch.nn.Tanh",
        "function": "torch.nn.functional.relu",
        "dtype": "torch.float16",
        "note": "torch.nn.Tanh",
    }
    description = {"class_path": f"{__name__}.Typed", "init_args": arguments}
    ours = Reader(Trust.of(["tests"])).read(description, nn.Module).build()
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--part", type=nn.Module)
    assert ours.seen == parser.instantiate(parser.parse_object({"part": description})).part.seen


NAMES = [
    *("logging.FileHandler", "planted.Part", "pathlib.Path", "torch.load", "torch.hub.load"),
    *(
        "torch.nn.Linear",
        "torch.nn.Sequential",
        "torch.nn.ReLU",
        "torch.nn.modules.module.warnings.warn",
    ),
    *("timm.create_model", "timm.utils.setup_default_logging", "lightning_tricks.networks.MLP"),
    *("lightning_tricks.networks.Darknet", "lightning_tricks.storage.files.write_text"),
    *(
        "lightning_tricks.data.detection.detection_data.write_text",
        "lightning.pytorch.loggers.CSVLogger",
    ),
]
TEXTS = [
    *NAMES,
    *(
        "marker",
        "hidden.yaml",
        "hidden",
        "FileHandler",
        "Part",
        "${oc.env:HOME}",
        "!!python/name:os.system",
    ),
    *(
        "{class_path: logging.FileHandler, init_args: {filename: marker}}",
        "class_path: planted.Part",
        "- planted.Part",
    ),
]
KEYS = [
    "device",
    "dtype",
    "filename",
    "log_path",
    "activation",
    "head",
    "cfg",
    "weights",
    "network.class_path",
    "__path__",
    "class_path",
    "init_args",
]
VALUES = st.recursive(
    st.sampled_from([*TEXTS, None, True, 1, 10**10]),
    lambda inner: st.one_of(
        st.lists(inner, max_size=2),
        st.dictionaries(st.sampled_from(KEYS), inner, max_size=2),
        st.builds(
            lambda name, group, arguments: {"class_path": name, group: arguments},
            st.sampled_from(NAMES),
            st.sampled_from(["init_args", "dict_kwargs"]),
            st.dictionaries(st.sampled_from(KEYS), inner, max_size=2),
        ),
    ),
    max_leaves=4,
)
SLOTS = [
    *(
        "model.network",
        "model.optimizer",
        "model.weights",
        "model.class_weights",
        "model.preprocess",
    ),
    *(
        "model.network.activation",
        "model.network.conv.device",
        "model.network.block",
        "model.network.stem",
    ),
    *("model.optimizer.lr", "data.root", "data.eval_transforms", "data.download_dir"),
]


def put(config, slot, value):
    *parents, last = slot.split(".")
    for name in parents:
        config = config[name]["init_args"]
    config[last] = value


@pytest.mark.parametrize("through", ["Run.open", "flags"])
def test_no_description_builds_or_imports_anything_unknown(through, monkeypatch):
    Path("planted.py").write_text("import torch\nclass Part(torch.nn.ReLU): pass\n")
    for name in "hidden", "hidden.yaml":
        Path(name).write_text("class_path: planted.Part")
    monkeypatch.syspath_prepend(Path.cwd())
    saved = torch.load(FOLDERS[-1] / "classifier.ckpt")
    saved = {key: saved[key] for key in saved.keys() - {"callbacks", "optimizer_states"}}
    handlers = list(logging.root.handlers)

    @settings(
        max_examples=300 if through == "Run.open" else 40,
        derandomize=True,
        deadline=None,
        database=None,
    )
    @given(st.sampled_from(SLOTS), VALUES)
    def attempt(slot, value):
        config = copy.deepcopy(saved["run_config"])
        put(config, slot, value)
        torch.save(saved | {"run_config": config}, "theirs.ckpt")
        # Any other error would be a traceback.
        with suppress(ValueError, SystemExit):
            if through == "Run.open":
                assert Run.open("theirs.ckpt").data is not None
            else:
                flags = "--model.mixup 0.3 --data.batch_size 9 --trainer.limit_val_batches 0"
                main(f"validate --ckpt_path theirs.ckpt {flags}".split())
        assert "planted" not in sys.modules
        assert not Path("marker").exists()
        assert logging.root.handlers == handlers

    attempt()


def test_an_option_of_a_newer_torch_is_dropped_only_if_it_is_off():
    def read(value):
        return Reader(Trust.of()).arguments(torch.optim.Adam, {"lr": 0.1, "added_later": value})

    assert read(False).build() == read(None).plain == {"lr": 0.1}
    with pytest.raises(ValueError, match="Adam has no argument added_later in torch 2"):
        read(True)
