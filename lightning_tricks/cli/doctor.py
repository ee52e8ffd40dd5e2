"""`doctor`. Every flag that it does not know goes to `fit`."""

import sys
import textwrap
from argparse import Namespace

from lightning_tricks.cli.runner import ConfigRunner
from lightning_tricks.experiments.doctor.examination import examine
from lightning_tricks.experiments.doctor.findings import Finding
from lightning_tricks.experiments.outcomes import study_folder
from lightning_tricks.storage.files import claim_folder, write_json


def doctor(options: Namespace) -> None:
    runner = ConfigRunner(options.fit_args)
    config = runner.resolve()
    folder = claim_folder(study_folder(runner, config, "doctor"), "version_")
    findings = []
    for finding in examine(runner, config, folder):
        findings.append(finding)
        print(_line(finding), flush=True)
    report = folder / "doctor.json"
    write_json(report, [finding._asdict() for finding in findings])
    print(f"\nWrote {report}")
    faults = [finding.check for finding in findings if finding.status == "fault"]
    if faults:
        sys.exit(f"Found {len(faults)} fault(s): {', '.join(faults)}.")


def _line(finding: Finding) -> str:
    heading = f"{finding.status.upper():<9}{finding.check:<18}"
    return heading + textwrap.indent(finding.message, " " * len(heading)).lstrip()
