import json
import struct
import time
from pathlib import Path

import pytest
import wandb
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

from lightning_tricks.cli import main
from lightning_tricks.cli.arguments import SHIPPED
from lightning_tricks.experiments.dashboards import workspace
from tests.cli.recipes import RECIPES, flags

BLOCK, HEADER = 32_768, 7
WANDB = "-c loggers/wandb --trainer.log_every_n_steps 2"


def records(path):
    """Read an offline run, which is a log of checksummed fragments in blocks."""
    data, place, payload = path.read_bytes(), HEADER, b""
    while place + HEADER <= len(data):
        if (left := -place % BLOCK) and left < HEADER:
            place += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, place)
        payload = payload + data[place + HEADER : place + HEADER + length]
        place = place + HEADER + length
        if kind in (1, 4):
            yield Record.FromString(payload)
            payload = b""


class Run:
    def __init__(self, path):
        self.records = list(records(path))
        self.start = next(record.run for record in self.records if record.HasField("run"))
        items = [item for record in self.records for item in record.history.item]
        self.keys = {item.key or item.nested_key[0] for item in items}
        updates = [item for record in self.records for item in record.config.update]
        self.config = {item.key: json.loads(item.value_json) for item in updates if item.key}
        self.artifacts = [r.artifact.type for r in self.records if r.HasField("artifact")]


def runs():
    assert wandb.run is None
    # W&B's service may still be writing when `finish` returns. This waits for it to end.
    wandb.teardown()
    return [
        Run(path)
        for path in sorted(Path().rglob("run-*.wandb"), key=lambda p: p.stat().st_mtime_ns)
    ]


def keys_of(panel):
    if hasattr(panel, "query"):
        return [panel.query["summaryTable"]["tableKey"]]
    if hasattr(panel, "y"):
        return [panel.x, *panel.y]
    return getattr(panel, "media_keys", None) or [panel.table_name]


@pytest.mark.parametrize("task", RECIPES)
def test_a_run_has_its_whole_config_and_every_key_of_its_dashboard(task, capsys):
    main(["fit", *flags(task, f"{WANDB} -c loggers/tensorboard")])
    (run,), (folder,) = runs(), Path("runs").glob("*/*")
    saved = yaml.safe_load((folder / "config.yaml").read_text())
    assert {key: run.config[key] for key in saved} == saved
    assert "model" not in run.artifacts
    built = workspace(task, "team", "project")
    assert {
        key for section in built.sections for panel in section.panels for key in keys_of(panel)
    } <= run.keys
    assert built._to_model().spec.section.panel_bank_config.sections
    figures = {key for key in run.keys if key.startswith("figures/")}
    assert set(EventAccumulator(str(folder / "tensorboard")).Reload().Tags()["images"]) == figures
    main(["dashboard", task])
    assert "Nothing was sent" in capsys.readouterr().out


def test_a_resumed_run_keeps_its_id_and_a_repeated_one_does_not():
    main(["fit", *flags("classifier", f"{WANDB} --trainer.logger.log_model true")])
    folder = "runs/nf_resnet-digits/version_0"
    # The client names its files after the id and the second.
    time.sleep(1)
    main(["fit", f"--ckpt_path={folder}/checkpoints/last.ckpt", "--trainer.max_epochs=4"])
    main(["fit", f"--config={folder}/config.yaml"])
    main(["compare", folder, "--wandb=project"])
    first, resumed, repeated, compared = runs()
    assert first.start.run_id == resumed.start.run_id != repeated.start.run_id
    assert "model" in first.artifacts
    assert "tables/compare" in compared.keys


def test_the_runs_of_an_ablation_are_grouped_with_its_table():
    main(
        [
            "ablate",
            *flags("classifier", f"{WANDB} --variant tricks/l2 --seeds 2 --trainer.max_epochs 1"),
        ]
    )
    *fits, table = runs()
    assert len({run.start.run_id for run in fits}) == 4
    assert {run.start.run_group for run in (*fits, table)} == {"nf_resnet-digits-ablate"}
    assert "tables/ablate" in table.keys


def test_the_sweeps_command_runs_and_logs_its_metric():
    sweep = yaml.safe_load((SHIPPED / "loggers/wandb_sweep.yml").read_text())
    chosen = [
        f"--{key}={spec.get('min') or spec['values'][0]}"
        for key, spec in sweep["parameters"].items()
    ]
    main([*sweep["command"][1:-1], *chosen, "--trainer.max_steps=2"])
    assert sweep["metric"]["name"] in runs()[0].keys


def test_the_saved_id_is_that_of_the_run_which_a_sweep_made():
    # An agent's run is open before the logger asks for one.
    wandb.init(id="bysweep")
    main(["fit", *flags("classifier", f"{WANDB} --trainer.max_epochs 1")])
    assert Path("runs/nf_resnet-digits/version_0/wandb_id").read_text() == "bysweep"
