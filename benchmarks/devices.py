"""Host waits and operation counts on the tests' imitated GPU: `python -m benchmarks.devices`."""

import logging
import tempfile
import warnings

import torch

from lightning_tricks.core.namespaces import LIGHTNING_PACKAGES
from lightning_tricks.reporting.tables import markdown_table
from tests.devices import steps


def main() -> None:
    warnings.simplefilter("ignore")
    for name in LIGHTNING_PACKAGES:
        logging.getLogger(name).setLevel(logging.ERROR)

    rows = [["task", "host waits", "operations", "waits at"]]
    with tempfile.TemporaryDirectory() as folder:
        for name in steps.TASKS:
            module = steps.build(name)
            waits, operations = steps.step_cost(module, steps.loader(name), default_root_dir=folder)
            rows.append([name, str(len(waits)), str(operations), ", ".join(waits)])
    print(markdown_table(rows), end="\n\n")

    rows = [["NF-ResNet-50, forward and backward", "ours", "timm"]]
    for precision, dtype in {"fp32": torch.float32, "bf16": torch.bfloat16}.items():
        counts = steps.resnet_50_operations(dtype)
        rows.append([precision, str(counts["ours"].total()), str(counts["timm"].total())])
    print(markdown_table(rows))


if __name__ == "__main__":
    main()
