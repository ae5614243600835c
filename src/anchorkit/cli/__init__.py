"""The `anchorkit` command: arguments in, one library call, result shown.

Each command imports the library inside its function, so that `--help` stays quick.
"""

from __future__ import annotations

import io
import os
import sys
import traceback
from typing import Any

import click

from anchorkit import __version__
from anchorkit.cli import demo, detect, eval, fit, inspect, plan, tile, tuning
from anchorkit.errors import FLAGS, AnchorkitError
from anchorkit.report.blocks import as_text
from anchorkit.report.json import dumps, error_payload

# Status 1 is a verdict, so nothing else may end with it, as click and Python would.
_BAD_INPUT, _BUG, _INTERRUPTED, _PIPE_CLOSED = 2, 70, 130, 141


class _Group(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """`--json` belongs to each command, but people also put it first."""
        is_first = len(args) > 1 and args[0] == "--json"
        return super().parse_args(ctx, [args[1], args[0], *args[2:]] if is_first else args)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        """Also makes the library's messages name flags."""
        if command := super().get_command(ctx, cmd_name):
            # Advice names the flags of other commands too. This command's own win.
            params = (param for each in (*self.commands.values(), command) for param in each.params)
            flags = (param for param in params if isinstance(param, click.Option))
            token = FLAGS.set({str(flag.name): max(flag.opts, key=len) for flag in flags})
            ctx.call_on_close(lambda: FLAGS.reset(token))
        return command

    def invoke(self, ctx: click.Context) -> Any:
        as_json = "--json" in ctx.args
        try:
            return super().invoke(ctx)
        except click.exceptions.Exit:
            raise
        except click.ClickException as error:
            if as_json:
                click.echo(dumps(error_payload(error, error.format_message())))
            raise
        except KeyboardInterrupt:
            ctx.exit(_INTERRUPTED)
        except BrokenPipeError:
            # Python flushes standard output once more as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(_PIPE_CLOSED)
        except (AnchorkitError, OSError) as error:
            click.echo(f"Error: {as_text(str(error))}", err=True)
            if as_json:
                click.echo(dumps(error_payload(error, str(error))))
            ctx.exit(_BAD_INPUT)
        except Exception:
            traceback.print_exc()
            ctx.exit(_BUG)


@click.group(
    "anchorkit",
    cls=_Group,
    commands=[
        demo.command,
        plan.command,
        tuning.check,
        tuning.tune,
        tile.command,
        fit.command,
        eval.command,
        inspect.command,
        detect.command,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Exit status: 0 done, 1 `check` advises a change or --min-map is missed, 2 bad input.",
)
@click.version_option(__version__)
def main() -> None:
    """Fit an object detector to your data, and measure it. Start with `anchorkit demo`."""
    # Nothing here is large enough for BLAS threads, and starting them slows NumPy's import.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
