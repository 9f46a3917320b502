from typing import TYPE_CHECKING, Any

import click

from tunecli.cli import options

if TYPE_CHECKING:
    from tunecli.core.records import Candidate
    from tunecli.models.onnx_model import OnnxModel
    from tunecli.tuning.plan import Plan

_FEW = 20  # workloads, for which more workers would take longer to start than they save
_UNRELATED = "it computes ", "not among "  # reasons that say nothing about the workload


@click.command("show")
@options.workloads()
@click.option("--tir", "form", flag_value="tir", help="Print the best kernel's TIR instead.")
@click.option("--asm", "form", flag_value="asm", help="Print its assembly instead.")
@click.option("--source", "form", flag_value="source", help="Print its CUDA C or LLVM IR instead.")
def command(form: str | None, **flags: Any) -> None:
    """Validate workloads; print shapes, templates and best configs."""
    from tunecli.measure.local import open_pool
    from tunecli.measure.trial import listing
    from tunecli.tuning.plan import make_plans, untuned_in_workers

    workloads, models, settings = options.resolve(**flags)
    options.warn_of_missing_log(settings)
    with open_pool(settings, workers=None if len(workloads) > _FEW else 1) as pool:
        plans = make_plans(workloads, pool.target, settings, pool.call)
        if form:
            for plan in plans:
                click.echo(pool.call(listing, plan.job, plan.choices()[0], form))
            return
        untuned = [plan.workload for plan in plans if not plan.best]
        ranked = (candidate for candidate, _ in untuned_in_workers(pool, settings, untuned))
        for plan in plans:
            click.echo(_description(plan, plan.best.candidate if plan.best else next(ranked)))
    for model in models:
        click.echo(_summary(model))


def _summary(model: "OnnxModel") -> str:
    """Last, where it is still on the screen."""
    from tunecli.report.text import counted, printable

    ports = model.input_ports + model.output_ports
    rows = [
        (printable(port.name), printable(f"{port.dtype or port.type}{port.shape}"))
        for port in ports
    ]
    if model.is_dynamic:
        others = "take others too" if model.takes_any_size else "are compiled again for others"
        rows.append(("sizes", f"{model.example}; its kernels {others}"))
    nodes = [node for piece in model.pieces for node in piece.graph.nodes]
    work = sum(node.op.flops() for node in nodes) / 1e9
    calls = counted(len(model.pieces), "native call")
    rows.append(("tunecli", f"{counted(len(nodes), 'kernel')} in {calls}, {work:.4g} GFLOP"))
    if reasons := model.reasons():
        left = counted(len(model.division.left), "node")
        rows.append(
            ("host", f"ONNX Runtime runs {left}, about {model.division.host_share:.0%} of the work")
        )
    return _block(f"{printable(model.name)}: model", rows + [("left", why) for why in reasons])


def _description(plan: "Plan", chosen: "Candidate") -> str:
    from tunecli.cli.terminal import milliseconds
    from tunecli.report.text import printable

    workload, op = plan.workload, plan.workload.op
    rows = [
        (t.name, f"{t.dtype}{list(t.shape)}" + (", constant" if t.constant else ""))
        for t in (*op.inputs(), *op.outputs())
    ]
    work = f"{op.flops() / 1e9:.4g} GFLOP, {op.moved_bytes() / 1e6:.4g} MB"
    rows += [
        ("work", f"{work}, count {workload.count}"),
        ("tolerance", f"{workload.tolerance:.3g}"),
    ]
    for name, space in plan.spaces.items():
        rows.append((name, f"{space.size:,} configs before constraints: {', '.join(space.knobs)}"))
    unrelated = [name for name, why in plan.declined.items() if why.startswith(_UNRELATED)]
    rows += [
        (n, f"does not apply: {why}") for n, why in plan.declined.items() if n not in unrelated
    ]
    if unrelated:
        rows.append(("others", f"for other operators, or not asked for: {', '.join(unrelated)}"))
    knobs = " ".join(f"{name}={value}" for name, value in chosen.config.items())
    if plan.history.awaited:
        rows.append(("best", f"not timed with today's code: {chosen.template} {knobs}"))
    elif plan.best:
        rows.append(
            ("best", f"{milliseconds(plan.best.outcome.median_ms)}: {chosen.template} {knobs}")
        )
    else:
        rows.append(("default", f"untuned: {chosen.template} {knobs}"))
    return _block(f"{printable(workload.name)}: {op.op}", rows)


def _block(heading: str, rows: list[tuple[str, str]]) -> str:
    width = max(len(label) for label, _ in rows)
    lines = [f"  {label:{width}}  {text}" for label, text in rows]
    return "\n".join([heading, *lines, ""])
