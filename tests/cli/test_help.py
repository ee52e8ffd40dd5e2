import re

import pytest

from lightning_tricks.cli import COMMANDS, main
from lightning_tricks.cli.config_parser import ConfigParser
from lightning_tricks.cli.short_help import FLAGS
from tests.helpers import run_python

SCREEN_LINES = 45
HELP_OF_ALL = f"""
import contextlib, sys
from lightning_tricks.cli import main
for command in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
assert "torch" not in sys.modules
"""


def test_every_help_fits_a_screen_and_needs_no_torch(monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    helps = re.split("^usage: ", run_python("-c", HELP_OF_ALL), flags=re.M)[1:]
    assert len(helps) == len(COMMANDS)
    assert max(text.count("\n") for text in helps) <= SCREEN_LINES


@pytest.mark.parametrize("command", FLAGS)
def test_the_short_help_names_real_flags_and_all_of_the_commands_own(command):
    known = set(ConfigParser(command).parser._option_string_actions)
    named = {flag.split()[0] for flag in FLAGS[command]}
    of_a_class = {flag for flag in named if flag.startswith(("--model.", "--data."))}
    assert named - of_a_class - known == {"--trust"}
    of_fit = set(ConfigParser("fit").parser._option_string_actions)
    assert known - of_fit - {"--verbose"} <= named


def test_the_full_list_is_behind_a_flag(capsys):
    with pytest.raises(SystemExit):
        main(["fit", "--help_all"])
    assert "--trainer.gradient_clip_val" in capsys.readouterr().out
