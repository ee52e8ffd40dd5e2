"""`export`."""

from argparse import Namespace

from lightning_tricks.runs.export import Export, export_run
from lightning_tricks.runs.outputs import refuse_precious
from lightning_tricks.runs.run import Run
from lightning_tricks.tasks.darknet_pair import open_darknet_pair


def export(options: Namespace) -> None:
    darknet = [path for path in (options.cfg, options.weights, options.names) if path]
    of_tasks = {"truncation": options.truncation, "suppress": options.suppress}
    extra = {name: value for name, value in of_tasks.items() if value is not None}
    if options.ckpt_path and not darknet:
        run = Run.open(options.ckpt_path, root=options.root)
        refuse_precious(options.output, [run.checkpoint.path], run.data)
        written = export_run(
            run, options.output, options.use, options.calibrate, options.int8, **extra
        )
    elif options.cfg and options.weights and not options.ckpt_path:
        if options.use or options.root or options.calibrate or options.int8:
            raise ValueError(
                "--use, --raw, --calibrate, --int8 and --data.root are for a run, not for "
                "Darknet files."
            )
        refuse_precious(options.output, darknet)
        detector, data = open_darknet_pair(options.cfg, options.weights, options.names)
        written = Export(detector, data).write(options.output, **extra)
        print(f"Images are resized by {data.resize}, as in the Darknet that wrote the weights.")
    else:
        raise ValueError("Give either --ckpt_path, or --cfg and --weights.")
    print("Wrote", ", ".join(map(str, written)))
