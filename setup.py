"""The one thing that pyproject.toml cannot say: found packages, and `configs/` among them."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["lightning_tricks*"]), "lightning_tricks.configs"],
    package_dir={"lightning_tricks": "lightning_tricks", "lightning_tricks.configs": "configs"},
)
