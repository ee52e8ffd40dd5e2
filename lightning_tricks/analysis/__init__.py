"""Plain functions that measure any `nn.Module`."""

from lightning_tricks.analysis.attacks import Robustness, robustness
from lightning_tricks.analysis.average_precision import average_precision
from lightning_tricks.analysis.gates import calibrate_gates, count_flops
from lightning_tricks.analysis.geometry import WeightPath, sharpness
from lightning_tricks.analysis.initialization import initialize, rescale
from lightning_tricks.analysis.probing import linear_probe
from lightning_tricks.analysis.sample_quality import quality_scores
from lightning_tricks.analysis.sampling import Sampler, seeded_noise
from lightning_tricks.analysis.signals import SignalPropagation, signal_propagation
from lightning_tricks.analysis.spectra import top_singular_values
from lightning_tricks.analysis.units import inspect_units
from lightning_tricks.reporting.signal_plots import plot_signals

__all__ = [
    "Robustness",
    "Sampler",
    "SignalPropagation",
    "WeightPath",
    "average_precision",
    "calibrate_gates",
    "count_flops",
    "initialize",
    "inspect_units",
    "linear_probe",
    "plot_signals",
    "quality_scores",
    "rescale",
    "robustness",
    "seeded_noise",
    "sharpness",
    "signal_propagation",
    "top_singular_values",
]
