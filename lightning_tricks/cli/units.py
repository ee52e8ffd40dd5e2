"""`units`."""

from argparse import Namespace
from pathlib import Path

import torch

from lightning_tricks.analysis.units import inspect_units
from lightning_tricks.core.hardware import autocast, best_device, fastest_dtype
from lightning_tricks.data import ImageData
from lightning_tricks.reporting.image_plots import plot_units
from lightning_tricks.reporting.publish import save_figure
from lightning_tricks.runs.saved_run import SavedRun


def units(options: Namespace) -> None:
    device, output = best_device(), options.output
    if (path := Path(options.model).expanduser()).exists():
        (run := SavedRun(path)).load_served()
        network, data, prepared = run.model.network, run.data, run.model.prepared
    else:
        network, data = _pretrained(options.model, options.image_size)
        network, prepared = network.to(device), torch.nn.Identity()
    batches = (
        prepared(images.to(device)) for images, _ in data.unlabelled_dataloader(options.input)[1]
    )
    with autocast(device, fastest_dtype(device)):
        found = inspect_units(
            network, options.layer, batches, options.units, options.count, stride=options.stride
        )
    patches = data.format.to_pixels(torch.stack([unit.patches for unit in found]))
    drops, fields = (
        torch.stack([getattr(unit, key) for unit in found]) for key in ("drops", "field")
    )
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
        {"classes": [], "channels": 3, "size": size, "mean": config.mean, "std": config.std}
    )
    return network.to(memory_format=torch.channels_last), data
