"""`anchorkit demo`."""

from __future__ import annotations

import shlex
import tempfile
from pathlib import Path

import click

from anchorkit.cli import options
from anchorkit.errors import AnchorkitError


@click.command("demo")
@click.argument("folder", required=False, type=options.PATH)
def command(folder: Path | None) -> None:
    """Try plan, check and tune on generated data.

    The files go into FOLDER, which must be new or empty, or else into a temporary folder.
    """
    from anchorkit.cli.demo_data import write_demo

    folder = folder or Path(tempfile.mkdtemp(prefix="anchorkit-demo-"))
    if folder.is_file() or (folder.exists() and any(folder.iterdir())):
        raise AnchorkitError(f"{folder} is not empty; name a new folder")
    labels, model = write_demo(folder)
    report = folder / "report.html"
    _run("plan", labels, model)
    _run("check", labels, model)
    _run("tune", labels, model, "-o", folder / "tuned.yaml", "--report", report)
    click.echo(f"Open the report in a browser: {report.resolve().as_uri()}")


def _run(name: str, *arguments: str | Path) -> None:
    words = list(map(str, arguments))
    click.secho(f"$ anchorkit {name} {shlex.join(words)}\n", fg="cyan", bold=True)
    click.get_current_context().find_root().command.main([name, *words], standalone_mode=False)
    click.echo()
