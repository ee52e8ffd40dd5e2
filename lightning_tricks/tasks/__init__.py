"""Thin LightningModules: a step, its metrics and its default callbacks."""

from lightning_tricks.tasks.adanet import AdaNetClassifier
from lightning_tricks.tasks.classifier import Classifier
from lightning_tricks.tasks.detector import Detector
from lightning_tricks.tasks.gan import GAN
from lightning_tricks.tasks.metric_learning import MetricLearner
from lightning_tricks.tasks.multi_label import MultiLabelClassifier
from lightning_tricks.tasks.pretraining import PretrainedClassifier
from lightning_tricks.tasks.sampled import HashedClassifier, ImportanceClassifier
from lightning_tricks.tasks.style import StyleSeparation
from lightning_tricks.tasks.target_propagation import TargetPropagation

__all__ = [
    "GAN",
    "AdaNetClassifier",
    "Classifier",
    "Detector",
    "HashedClassifier",
    "ImportanceClassifier",
    "MetricLearner",
    "MultiLabelClassifier",
    "PretrainedClassifier",
    "StyleSeparation",
    "TargetPropagation",
]
