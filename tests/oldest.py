"""What `make test-oldest` runs: a check that each package is at its bound, then the quick tests."""

import sys
from importlib.metadata import metadata, requires, version

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

QUICK = ["tests"]


def lower_bound(specifiers):
    (bound,) = (Version(each.version) for each in specifiers if each.operator == ">=")
    return bound


def above_their_bounds():
    """Name what the resolver had to raise, so that its bound is one that nobody can install."""
    found = []
    python = Version("{}.{}".format(*sys.version_info))
    if python != lower_bound(SpecifierSet(metadata("lightning_tricks")["Requires-Python"])):
        found.append(f"Python {python}")
    for requirement in map(Requirement, requires("lightning_tricks")):
        is_tool = requirement.marker and requirement.marker.evaluate({"extra": "dev"})
        if is_tool or requirement.name.replace("-", "_") == "lightning_tricks":
            continue
        installed = Version(Version(version(requirement.name)).base_version)
        if installed != lower_bound(requirement.specifier):
            found.append(f"{requirement.name} {installed}")
    return found


if __name__ == "__main__":
    if raised := above_their_bounds():
        sys.exit(f"These are not at their lower bounds in pyproject.toml: {', '.join(raised)}.")
    sys.exit(pytest.main(sys.argv[1:] or QUICK))
