import psutil

from benchmarks.goal_report import CALLBACK_SHARE, INFERENCE, TRAINING, Result, Stage, report
from benchmarks.gpu_check import run_stage

RESULTS = [
    Result("a", "peer", 1.0, 1.31, TRAINING),
    Result("b", "peer", 1.0, 1.29, TRAINING),
    Result("c", "peer", 1.0, 2.0, INFERENCE),
    Result("d", "peer", 1.0, 1.5, INFERENCE),
    Result("e", "bare", 1.019, 1.0, CALLBACK_SHARE),
    Result("f", "bare", 1.021, 1.0, CALLBACK_SHARE),
]


def last_cells(text):
    rows = text.partition("## Goals")[2].strip().splitlines()[2:]
    return [row.strip("| ").rpartition("|")[2].strip() for row in rows]


def test_each_figure_is_held_to_its_own_goal_but_not_on_a_cpu():
    stages = [Stage("training", 1, "", "")]
    assert last_cells(report("A card", True, stages, RESULTS)) == ["met", "missed"] * 3
    assert last_cells(report("A CPU", False, stages, RESULTS)) == ["none"] * 6


def test_a_stage_that_fails_is_in_the_report_with_its_output():
    stage = run_stage("inference", ["-c", "raise MemoryError('the card is full')"], 600)
    text = report("A card", True, [stage], [])
    assert "failed" in text
    assert "MemoryError: the card is full" in text


def test_a_stage_that_hangs_is_ended_and_none_starts_after_the_deadline():
    before = psutil.Process().children()
    stage = run_stage("tests", ["-c", "import time; time.sleep(600)"], 0.1)
    assert stage.problem.startswith("stopped")
    assert psutil.Process().children() == before
    assert run_stage("training", ["-c", ""], -1).problem.startswith("not started")
