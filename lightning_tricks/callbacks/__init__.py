"""Tricks for any LightningModule, from `lightning.pytorch` or `pytorch_lightning`."""

from lightning_tricks.callbacks.averaging.ema import EMA
from lightning_tricks.callbacks.averaging.history import AverageHistory
from lightning_tricks.callbacks.averaging.side_by_side import SideBySide
from lightning_tricks.callbacks.averaging.snapshots import FastGeometricEnsemble, SnapshotEnsemble
from lightning_tricks.callbacks.averaging.starting import Plateau as Plateau
from lightning_tricks.callbacks.averaging.swa import SWA
from lightning_tricks.callbacks.averaging.swag import SWAG
from lightning_tricks.callbacks.clipping import GradientClipping
from lightning_tricks.callbacks.elastic import ElasticAveraging
from lightning_tricks.callbacks.exact_resume import ExactResume
from lightning_tricks.callbacks.fine_tuning import FineTuning
from lightning_tricks.callbacks.hard_samples import HardSamples
from lightning_tricks.callbacks.initialization import Initialization
from lightning_tricks.callbacks.monitors.execution_rates import ExecutionRates
from lightning_tricks.callbacks.monitors.learning_curves import LearningCurves
from lightning_tricks.callbacks.monitors.sample_grid import SampleGrid
from lightning_tricks.callbacks.monitors.signal_plot import SignalPropagationPlot
from lightning_tricks.callbacks.monitors.spectral_monitor import SpectralMonitor
from lightning_tricks.callbacks.natural_gradient import NaturalGradient
from lightning_tricks.callbacks.orthogonal import OrthogonalRegularization
from lightning_tricks.callbacks.penalties import MaxNorm, WeightPenalty, WeightStandardization
from lightning_tricks.callbacks.probed_fine_tuning import LinearProbeFineTuning
from lightning_tricks.callbacks.scaled_rate import ScaledRate

__all__ = [
    "EMA",
    "SWA",
    "SWAG",
    "AverageHistory",
    "ElasticAveraging",
    "ExactResume",
    "ExecutionRates",
    "FastGeometricEnsemble",
    "FineTuning",
    "GradientClipping",
    "HardSamples",
    "Initialization",
    "LearningCurves",
    "LinearProbeFineTuning",
    "MaxNorm",
    "NaturalGradient",
    "OrthogonalRegularization",
    "SampleGrid",
    "ScaledRate",
    "SideBySide",
    "SignalPropagationPlot",
    "SnapshotEnsemble",
    "SpectralMonitor",
    "WeightPenalty",
    "WeightStandardization",
]
