"""One screen of help for the Trainer's commands. Their full list needs torch to be imported."""

FULL_HELP = "--help_all"

_CHECKPOINT = {
    "--ckpt_path RUN": "a run folder or a checkpoint",
    "--use NAME": "which of its weights: raw, EMA, an ensemble; default: those that it serves",
}
_DEVICES = {
    "--trainer.accelerator NAME": "cpu, cuda or mps; default: the best that is found",
    "--trainer.devices N": "how many of them",
    "--trainer.precision NAME": "such as 32-true or bf16-mixed",
    "--trust PACKAGE": "let a checkpoint build the classes of a package of yours",
}
_SCORING = {
    **_CHECKPOINT,
    "--data.root PATH": "other data, or where the run's is now",
    "--data.batch_size N": "samples at a time",
    **_DEVICES,
}
FLAGS = {
    "fit": {
        "--config NAME_OR_FILE": "a shipped config or your own; later ones overlay earlier ones",
        "--ckpt_path RUN": "resume this run folder or checkpoint",
        "--data.root PATH": "your data",
        "--data.batch_size N": "samples in a step, on each device",
        "--model.optimizer.lr RATE": "the learning rate",
        "--model.weights FILE": "start from these weights",
        "--trainer.max_epochs N": "the length of the run",
        "--trainer.max_steps N": "or that in steps",
        "--trainer.max_time DD:HH:MM:SS": "a time limit, into which the schedule is fitted",
        "--trainer.default_root_dir PATH": "where the run's folder is made; default: runs",
        "--seed_everything N": "the seed",
        **_DEVICES,
        "--print_config": "show every setting, and stop",
        "--model.help CLASS": "list the arguments of a task",
        "--data.help CLASS": "list the arguments of a DataModule",
    },
    "validate": _SCORING,
    "test": _SCORING,
    "predict": {
        **_CHECKPOINT,
        "--ckpt_path RUN": "a run folder, a checkpoint or an exported file",
        "--input PATH": "an image, a folder or a video",
        "--output FILE": "a .csv, a .pt or a detector's .json",
        "--top_k N": "how many classes to name",
        "--min_score X": "of a box or a label; default: the fitted threshold",
        "--pictures FOLDER": "where to draw a detector's boxes",
        "--int8": "quantise the run first, and print what that costs",
        "--cfg FILE": "a Darknet .cfg, in place of a run",
        "--weights FILE": "its .weights",
        "--names FILE": "its class names",
        **_DEVICES,
    },
}


def short_help(command: str, purpose: str) -> str:
    flags = FLAGS[command] | {FULL_HELP: "list every flag"}
    width = max(map(len, flags))
    lines = [f"  {flag:<{width}}  {meaning}" for flag, meaning in flags.items()]
    return "\n".join([f"usage: lightning-tricks {command} [FLAG ...]", "", purpose, "", *lines])
