"""`export`."""

from argparse import Namespace

from lightning_tricks.runs.export import Exportable


def export(options: Namespace) -> None:
    darknet = options.cfg, options.weights
    if options.ckpt_path and not (any(darknet) or options.names):
        source = Exportable.from_checkpoint(options.ckpt_path, options.raw, options.root)
    elif all(darknet) and not options.ckpt_path:
        source = Exportable.from_darknet(options.cfg, options.weights, options.names)
    else:
        raise ValueError("Give either --ckpt_path, or --cfg and --weights.")
    given = {path.resolve() for path in (options.ckpt_path, options.names, *darknet) if path}
    written = [options.output]
    if options.output.suffix.lower() == ".weights":
        written += [options.output.with_suffix(suffix) for suffix in (".cfg", ".names")]
    if same := given & {path.resolve() for path in written}:
        raise ValueError(f"That would overwrite {same.pop()}. Choose another --output.")
    print("Wrote", ", ".join(map(str, source.write(options.output, options.truncation))))
