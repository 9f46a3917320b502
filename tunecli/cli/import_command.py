"""`tunecli import`: a workload file from another tool's description of a network."""

from pathlib import Path

import click

from tunecli.cli import options


@click.command("import")
@click.argument("file", type=options.FILE)
@click.option("--out", "-o", type=options.FILE, help="The workload file.  [default: stdout]")
@click.option(
    "--format",
    "form",
    type=click.Choice(["onnx", "benchdnn", "autotvm"], case_sensitive=False),
    help="[default: onnx for *.onnx, autotvm for JSON lines, else benchdnn]",
)
@click.option(
    "--layout",
    metavar="channels_last|channels_first",
    help="Or a layout of that kind, such as NHWC.  [default: the file's; benchdnn: channels_last]",
)
@click.option(
    "--shape",
    "shapes",
    metavar="NAME=SIZES",
    multiple=True,
    help="ONNX: fixes an input (x=1x3x224x224) or a named dimension (batch=8).",
)
@click.option("--chains", is_flag=True, help="ONNX: join fusable convolutions into conv_chain.")
@click.option(
    "--deconv/--conv",
    default=None,
    help="benchdnn: the driver that the file is for.  [default: told from its path and shapes]",
)
def command(
    file: Path,
    out: Path | None,
    form: str | None,
    layout: str | None,
    shapes: tuple[str, ...],
    chains: bool,
    deconv: bool | None,
) -> None:
    """Write a workload file from ONNX, benchdnn or an AutoTVM log."""
    from tunecli.core.outputs import check_outputs, write_whole
    from tunecli.spec.importers import import_file

    check_outputs([file], out, kind="workloads")
    driver = None if deconv is None else "deconv" if deconv else "conv"
    imported = import_file(file, form, layout, shapes, chains, driver)
    if out:
        write_whole(out, imported.text, "workloads")
    else:
        click.echo(imported.text, nl=False)
    for line in imported.left_out:
        click.echo(f"left out: {line}", err=True)
    written = f"Wrote {out}" if out else "Found"
    click.echo(
        f"{written}: {imported.workloads} workloads for {imported.layers} layers", err=not out
    )
