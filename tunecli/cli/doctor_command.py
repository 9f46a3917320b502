import click

from tunecli.core.machine import require_platform


@click.command("doctor")
def command() -> None:
    """Say what this machine can do, and what is missing."""
    require_platform()
    from tunecli.commands.doctor import examine
    from tunecli.report.screen import show
    from tunecli.report.table import Table

    findings = examine()
    rows = [["ok" if f.ok else "missing", f.subject, f.detail] for f in findings]
    show(Table(["", "what", "detail"], rows))
    if any(finding.needed and not finding.ok for finding in findings):
        raise SystemExit(1)
