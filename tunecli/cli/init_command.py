"""`tunecli init`: a workload file to start from."""

import shlex
from pathlib import Path

import click

from tunecli.cli import options

_STARTER = """\
# What to compute. `tunecli ops` lists the operators, and `tunecli ops conv2d` the keys of one.
defaults:                     # fills in each workload that has such a key
  layout: NHWC                # batch, height, width, channels; or NCHW, NDHWC, NWC, ...

workloads:
  - name: block1.conv         # a label, for reports and for tunecli.load
    op: conv2d
    input: [1, 56, 56, 64]    # in the order of layout
    out_channels: 64
    kernel: 3                 # a number, or one per spatial axis; so are stride and dilation
    stride: 1
    padding: 1                # or [[top, bottom], [left, right]], same, valid
    bias: true
    activation: relu
    count: 2                  # how often the model runs it
"""


@click.command("init")
@click.argument("file", type=options.FILE, default="workloads.yaml")
def command(file: Path) -> None:
    """Write a starter workload file, workloads.yaml unless given. It never overwrites."""
    from tunecli.core.errors import InputError
    from tunecli.core.outputs import write_whole

    if file.is_file():
        raise InputError(f"{file} exists already; give another name, as in `tunecli init new.yaml`")
    write_whole(file, _STARTER, "workloads")
    click.echo(f"Wrote {file}. Edit it, then run: tunecli tune {shlex.quote(str(file))}")
