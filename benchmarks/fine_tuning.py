"""`timm/fine_tune` beside a linear probe: `python -m benchmarks.fine_tuning ROOT [FLAGS OF FIT]`.

ROOT needs a test split. The probe is scikit-learn's logistic regression on the same pretrained
features, with a cross-validated penalty. It also learns from the images that the fit holds out.
"""

import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import timm
import torch
import yaml
from sklearn.linear_model import LogisticRegressionCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn
from torchmetrics.functional.classification import multiclass_calibration_error

from lightning_tricks import Run
from lightning_tricks.data import ImageData


@torch.no_grad()
def outputs(network: nn.Module, *loaders: Iterable) -> tuple[torch.Tensor, torch.Tensor]:
    pairs = [(network(images), labels) for loader in loaders for images, labels in loader]
    values, labels = zip(*pairs, strict=True)
    return torch.cat(values), torch.cat(labels)


def probe_accuracy(network: dict, data: ImageData) -> float:
    options = network["init_args"] | network["dict_kwargs"] | {"num_classes": 0}
    body = timm.create_model(**options).eval().to(memory_format=torch.channels_last)
    known, labels = outputs(body, data.unaugmented_batches(sys.maxsize), data.val_dataloader())
    held, truth = outputs(body, data.test_dataloader())
    regression = LogisticRegressionCV(Cs=np.logspace(-4, 1, 11), max_iter=1000)
    return make_pipeline(StandardScaler(), regression).fit(known, labels).score(held, truth)


def main(root: str, *flags: str) -> None:
    with tempfile.TemporaryDirectory() as runs:
        fit = ["fit", "--config=timm/fine_tune", f"--data.root={root}", *flags]
        fit.append(f"--trainer.default_root_dir={runs}")
        subprocess.run([sys.executable, "-m", "lightning_tricks", *fit], check=True)
        folder = next(Path(runs).glob("*/version_0"))
        config = yaml.safe_load((folder / "config.yaml").read_bytes())
        network = config["model"]["init_args"]["network"]
        run = Run.open(folder, trust=[network["init_args"]["model_name"]])
        logits, truth = outputs(run.model.eval(), run.data.test_dataloader())
        probabilities = (logits / run.model.fitted_calibration().temperature).softmax(1)
        accuracy = (logits.argmax(1) == truth).float().mean()
        error = multiclass_calibration_error(probabilities, truth, logits.shape[1])
        print(f"Fine-tuned: {accuracy:.1%} of {len(truth):,}, calibration error {error:.3f}")
        print(f"Linear probe: {probe_accuracy(network, run.data):.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
