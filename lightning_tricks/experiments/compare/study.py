"""`compare`."""

from collections.abc import Iterator, Sequence
from typing import Any

from lightning_tricks.core.progress import progress
from lightning_tricks.experiments.compare import mixtures
from lightning_tricks.experiments.compare.comparison import Comparison
from lightning_tricks.experiments.compare.rows import Row
from lightning_tricks.experiments.compare.scoring import Scorer
from lightning_tricks.experiments.scored_runs import run_names
from lightning_tricks.runs.run import Run
from lightning_tricks.runs.weight_sets import SAMPLES


def compare(
    run: Run | Sequence[Run],
    data: Any = None,
    metric: str | None = None,
    mode: str | None = None,
    soup: bool | None = None,
) -> Comparison:
    """Score the raw weights, every average and every ensemble of a run, and name the one to use.

    The module's own `validation_step` does the scoring. Afterwards `run.using(name)` takes the
    name of any row.

    Args:
        run: A run, or several on the same data. The first then takes the names of all rows.
        data: A validation loader or a DataModule; by default the run's.
        metric: The logged metric to judge by; by default the one that the module or the run's
            `ModelCheckpoint` monitors.
        mode: `min` or `max`. It is asked for where neither those nor the metric's name say.
        soup: Also average the weights of several runs. By default that is done unless their
            configs show that they were not fine-tuned from the same weights.
    """
    runs = [run] if isinstance(run, Run) else list(run)
    home = runs[0]
    scorer = Scorer(runs, data, metric, mode)
    rows: list[Row] = []
    served: list[Row] = []
    for one, title in zip(runs, run_names(runs), strict=True):
        prefix = f"{title}: " if len(runs) > 1 else ""
        own = list(_rows_of(scorer, one, prefix, home))
        rows += own
        served += [row for row in own if row.name == prefix + one.served]
    if not rows:
        raise ValueError(" ".join(scorer.skipped.values()))
    if 1 < len(runs) == len(served):
        rows += filter(None, [mixtures.ensemble_of_runs(scorer, runs, served)])
        if soup is None:
            soup = mixtures.may_share_a_basin(runs) and mixtures.take_same_inputs(runs, scorer)
        if soup:
            rows += mixtures.soups(scorer, runs, served)
    return Comparison(scorer, rows)


def _rows_of(scorer: Scorer, run: Run, prefix: str, home: Run) -> Iterator[Row]:
    """Yield a run's rows, and tell `home` how to make those that it has not recorded itself."""
    is_usable_at_home = mixtures.take_same_inputs([home, run], scorer)
    for name in progress(list(run.recorded()), f"Scoring {prefix}weights"):
        row = scorer.row(run, name, prefix + name)
        if row is None:
            continue
        if prefix and is_usable_at_home:
            home.recipes[row.name] = mixtures.recipe(home, "ensemble", [(run, name)])
        yield row
        # SWAG's samples are exchangeable, so shares could only fit noise.
        if not name.endswith(SAMPLES) and (fitted := mixtures.weighted(scorer, row)):
            weighted, shares = fitted
            if is_usable_at_home:
                home.recipes[weighted.name] = mixtures.recipe(
                    home, "ensemble", [(run, name)], shares
                )
            yield weighted
