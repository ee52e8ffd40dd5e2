"""`tune`. Without a script, every flag that it does not know goes to `fit`."""

import shlex
from argparse import Namespace

import yaml

from lightning_tricks.cli.ablate import subject_of, tell
from lightning_tricks.experiments.engine.config import ConfigSubject
from lightning_tricks.experiments.engine.trainings import Trainings
from lightning_tricks.experiments.tune import Search, parse_space
from lightning_tricks.runs.outputs import refuse_precious
from lightning_tricks.storage.files import write_text


def tune(options: Namespace) -> None:
    if options.output:
        refuse_precious(options.output)
    subject, folder = subject_of(options, "tune")
    space = parse_space(options.search, subject.takes_fractions)
    # A trial runs as it would by itself, so that the best one can be repeated.
    trainings = Trainings(
        subject,
        folder,
        options.metric,
        options.mode,
        options.weights,
        shares_numbers=False,
        tell=lambda line: None,
    )
    with trainings:
        search = Search(trainings, space, options.sampler, tell)
        search.run(options.trials, not options.no_pruning)
    settings, value = search.best()
    best = subject.with_settings(settings).settings
    is_config = isinstance(subject, ConfigSubject)
    output = options.output or folder / "best.yaml"
    write_text(
        output, yaml.safe_dump(best if is_config else settings, sort_keys=False, allow_unicode=True)
    )
    direction = "higher" if trainings.mode == "max" else "lower"
    against = "" if search.base_value is None else f", against the base's {search.base_value:.4g}"
    print(f"\nBest {trainings.metric}: {value:.4g} ({direction} is better){against}, with")
    if is_config:
        print(*(f"  --{key} {setting}" for key, setting in settings.items()), sep="\n")
    else:
        print(f"  {shlex.join(best)}")
    print(f"Wrote {output}. The best of many runs is flattered by luck: confirm it with ablate.")
