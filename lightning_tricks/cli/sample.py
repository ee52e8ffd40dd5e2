"""`sample`."""

import math
from argparse import Namespace
from itertools import pairwise
from pathlib import Path

import torch

from lightning_tricks.analysis.extractors import metric_name
from lightning_tricks.analysis.sampling import check_truncation
from lightning_tricks.cli.parsers import SWEEP
from lightning_tricks.experiments.sample import SavedGenerator
from lightning_tricks.reporting.image_plots import plot_image_rows
from lightning_tricks.reporting.plots import plot_truncation_curves
from lightning_tricks.reporting.publish import save_figure
from lightning_tricks.reporting.tables import markdown_table
from lightning_tricks.runs.outputs import make_way, require_free
from lightning_tricks.storage.files import write_json

DEFAULT_ROWS, MAX_GRID_IMAGES = 10, 10_000


def _complete(options: Namespace) -> None:
    """Fill in the defaults that depend on other flags, and refuse what does not go together."""
    if options.interpolate is not None and options.sweep is not None:
        raise ValueError("Give only one of --interpolate and --sweep.")
    if options.output is None:
        options.output = Path("samples.png")
        options.unnamed = [options.output]
    else:
        options.unnamed = []
    if options.sweep is not None:
        curve = _curve_path(options.output)
        options.unnamed += [curve, curve.with_suffix(".json")]
    for path in options.unnamed:
        require_free(path)
    options.grid = options.output.suffix.lower() == ".png"
    plain = options.interpolate is None and options.sweep is None
    if not options.grid and (not plain or (options.output.suffix and not options.output.is_dir())):
        raise ValueError(
            f"--output must be a .png file{' or a folder' * plain}, not {options.output}."
        )
    if options.count is None:
        options.count = 8 if plain else 1
    if options.count < 1 or (options.interpolate is not None and options.interpolate < 2):
        raise ValueError("--count must be at least 1, and --interpolate at least 2.")
    if options.sweep is not None:
        if options.truncation is not None:
            raise ValueError("--sweep sets the truncations, so leave out --truncation.")
        options.sweep = options.sweep or SWEEP
    for truncation in options.sweep or [options.truncation]:
        check_truncation(truncation)


def _curve_path(output: Path) -> Path:
    return output.with_stem(f"{output.stem}_curve")


def sample(options: Namespace) -> None:
    _complete(options)
    saved = SavedGenerator(options.ckpt_path, options.root)
    names, seeds = saved.class_names, range(options.seed, options.seed + options.count)
    labels = saved.labels(options.classes) if options.classes else list(range(len(names)))
    if not options.grid:
        saved.write_files(labels, seeds, options.truncation, options.output)
        print(f"Wrote {len(labels) * len(seeds):,} image(s) to {options.output}")
        return
    if not options.classes:
        labels = labels[:: math.ceil(len(labels) / DEFAULT_ROWS)]
    steps = options.interpolate or len(options.sweep or [None])
    if len(labels) * len(seeds) * steps > MAX_GRID_IMAGES:
        raise ValueError(f"A grid holds {MAX_GRID_IMAGES:,} images. Make --output a folder.")

    rows, columns = [names[label] for label in labels], []
    if options.sweep:
        images = torch.stack([saved.grid(labels, seeds, t).flatten(0, 1) for t in options.sweep], 1)
        columns = [f"{truncation:g}" for truncation in options.sweep]
    elif options.interpolate:
        images = saved.interpolation(labels, seeds, options.interpolate, options.truncation)
        rows = [f"{first[:10]} → {second[:10]}" for first, second in pairwise(rows)] or rows
    else:
        images = saved.grid(labels, seeds, options.truncation)
    for path in options.unnamed:
        make_way(path)
    titles = [title for title in rows for _ in range(len(images) // len(rows))]
    save_figure(
        plot_image_rows(images.numpy(), titles if len(names) > 1 else [], columns), options.output
    )
    print(f"Wrote {options.output}")
    if options.sweep:
        _write_curve(saved, options)


def _write_curve(saved: SavedGenerator, options: Namespace) -> None:
    if saved.model is None or saved.data is None:
        print("There is no curve, because this file names no real images to compare with.")
        return
    extractor = options.extractor or saved.model.extractor
    rows = saved.truncation_curve(options.sweep, extractor)
    print(markdown_table([list(rows[0]), *([f"{v:.4g}" for v in row.values()] for row in rows)]))
    keys = (metric_name(score, extractor) for score in ("precision", "recall", "frechet"))
    path = _curve_path(options.output)
    save_figure(plot_truncation_curves({options.ckpt_path.stem: rows}, *keys), path)
    write_json(path.with_suffix(".json"), {"extractor": extractor, "rows": rows})
    print(f"Wrote {path} and {path.with_suffix('.json')}")
