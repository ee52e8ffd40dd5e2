"""What `make test-oldest` runs: a check that each package is at its bound, then the quick tests."""

import sys
from fnmatch import fnmatch
from importlib.metadata import files, metadata, requires, version
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

# Patterns of files, each with patterns of its tests. Together they use every dependency.
QUICK = {
    "analysis/test_average_precision.py": ["*"],
    "analysis/test_paired.py": ["*"],
    "analysis/test_sampling.py": ["*inception*"],
    "callbacks/test_every_callback.py": ["test_both_namespaces*", "test_resuming*SWAG*"],
    "cli/test_commands.py": ["*alone_serves*", "test_transforms*"],
    "cli/test_doctor.py": ["test_breast_cancer*"],
    "cli/test_export.py": ["*AdaNet*", "*darknet*"],
    "cli/test_studies.py": ["test_ablate_judges*", "test_tune*bayesian*"],
    "cli/test_wandb.py": ["*dashboard?detector*"],
    "data/test_decoding.py": ["*"],
    "data/test_detection_files.py": ["*"],
    "data/test_dataset_objects.py": ["*"],
    "deploy/test_engines.py": ["test_int8_is_close*"],
    "deploy/test_freeze.py": ["test_it_equals*"],
    "experiments/test_study_cache.py": ["*sbatch*", "*in_a_worker*"],
    "inference/test_detectors.py": ["*exported*suppress*"],
    "inference/test_video.py": ["*"],
    "layers/test_*.py": ["*"],
    "losses/test_*.py": ["*"],
    "networks/test_residual_networks.py": ["*timm*"],
    "optim/test_*.py": ["*"],
    "reporting/test_*.py": ["*"],
    "runs/test_nothing_lost.py": ["test_a_remote_folder*"],
    "storage/test_allocation.py": ["*"],
    "storage/test_reading.py": ["*newer_torch*", "*parser*"],
    "test_formats.py": ["*"],
    "test_windows.py": ["*"],
}
TESTS = Path(__file__).parent


class OnlyQuick:
    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if is_quick(item)]


def is_quick(item):
    file = item.path.relative_to(TESTS).as_posix()
    patterns = [name for key in QUICK if fnmatch(file, key) for name in QUICK[key]]
    return any(fnmatch(item.name, pattern) for pattern in patterns)


def requirements():
    """Yield what the project and its extras need, the tools of `dev` aside."""
    for requirement in map(Requirement, requires("lightning_tricks")):
        is_tool = requirement.marker and requirement.marker.evaluate({"extra": "dev"})
        if not is_tool and canonicalize_name(requirement.name) != "lightning-tricks":
            yield requirement


def never_imported():
    def is_imported(name):
        return any(file.parts[0].removesuffix(".py") in sys.modules for file in files(name))

    return sorted({each.name for each in requirements() if not is_imported(each.name)})


def lower_bound(specifiers):
    (bound,) = (Version(each.version) for each in specifiers if each.operator == ">=")
    return bound


def above_their_bounds():
    """Name what the resolver had to raise, so that its bound is one that nobody can install."""
    found = []
    python = Version("{}.{}".format(*sys.version_info))
    if python != lower_bound(SpecifierSet(metadata("lightning_tricks")["Requires-Python"])):
        found.append(f"Python {python}")
    for requirement in requirements():
        installed = Version(Version(version(requirement.name)).base_version)
        if installed != lower_bound(requirement.specifier):
            found.append(f"{requirement.name} {installed}")
    return found


if __name__ == "__main__":
    if raised := above_their_bounds():
        sys.exit(f"These are not at their lower bounds in pyproject.toml: {', '.join(raised)}.")
    if sys.argv[1:]:
        sys.exit(pytest.main(sys.argv[1:]))
    paths = [str(file) for pattern in QUICK for file in sorted(TESTS.glob(pattern))]
    status = pytest.main([*paths, "-q", "--disable-warnings"], plugins=[OnlyQuick()])
    if unused := never_imported():
        print(f"No quick test imported {', '.join(unused)}. Add one to tests/oldest.py.")
    sys.exit(status)
