"""`units`."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from lightning_tricks.analysis.units import inspect_units
from lightning_tricks.core.hardware import autocast, best_device, fastest_dtype
from lightning_tricks.data import ImageData
from lightning_tricks.experiments.scored_runs import open_runs
from lightning_tricks.reporting.image_plots import plot_units
from lightning_tricks.reporting.publish import save_figure
from lightning_tricks.runs.outputs import make_way, require_free
from lightning_tricks.storage.paths import as_path


def units(options: Namespace) -> None:
    device = best_device()
    output = options.output or Path("units.png")
    if options.output is None:
        require_free(output)
    if (path := as_path(options.model)).exists():
        (run,) = open_runs([path])
        run.require("units", model=["network", "prepared"], data=["format"])
        model: Any = run.model
        network, data, prepared = model.network, run.data, model.prepared
        computing = run.autocast()
    else:
        network, data = _pretrained(options.model, options.image_size)
        network, prepared = network.to(device), torch.nn.Identity()
        computing = autocast(device, fastest_dtype(device))
    batches = (
        prepared(images.to(device)) for images, _ in data.unlabelled_dataloader(options.input)[1]
    )
    with computing:
        found = inspect_units(
            network, options.layer, batches, options.units, options.count, stride=options.stride
        )
    patches = data.format.to_pixels(torch.stack([unit.patches for unit in found]))
    drops, fields = (
        torch.stack([getattr(unit, key) for unit in found]) for key in ("drops", "field")
    )
    if options.output is None:
        make_way(output)
    save_figure(plot_units(patches, drops, fields, [f"unit {n}" for n in options.units]), output)
    print(f"Wrote {output}")


def _pretrained(name: str, side: int | None) -> tuple[torch.nn.Module, ImageData]:
    import timm

    if not timm.is_model(name):
        raise ValueError(f"{name!r} is neither a run, a checkpoint nor a model of timm.")
    network, data = timm.create_model(name, pretrained=True), ImageData(batch_size=32)
    config = timm.get_pretrained_cfg(name)
    assert config
    size = (side, side) if side else config.input_size[1:]
    data.load_state_dict(
        {
            "classes": [],
            "channels": 3,
            "size": size,
            "mean": config.mean,
            "std": config.std,
            "split": None,
        }
    )
    return network.to(memory_format=torch.channels_last), data
