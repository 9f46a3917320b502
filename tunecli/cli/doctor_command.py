import click


@click.command("doctor")
def command() -> None:
    """Say what this machine can do, and what is missing."""
    from tunecli.commands.doctor import examine
    from tunecli.report.screen import show, table

    findings = examine()
    rows = [["ok" if f.ok else "missing", f.subject, f.detail] for f in findings]
    show(table(["", "what", "detail"], rows))
    if any(finding.needed and not finding.ok for finding in findings):
        raise SystemExit(1)
