"""The `tilefit` command. Each command imports its machinery when it runs, so that --help and `show` are quick."""

import atexit
import gc
import sys
from collections import Counter
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from .. import __version__
from ..errors import UserError
from .bench import bench
from .check import check
from .diff import diff
from .emit import emit
from .output import say, tell
from .report import report
from .show import show
from .tune import tune

atexit.register(gc.freeze)  # collecting every module's cycles at exit takes a tenth of `show`


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """A flag that takes one value would silently keep the last of two."""
        *_, given = self.make_parser(ctx).parse_args(list(args))
        for flag, count in Counter(given).items():
            if count > 1 and isinstance(flag, TyperOption) and not (flag.multiple or flag.is_flag):
                raise UserError(f"{flag.opts[0]} is given {count} times, and takes one value. Give it once.")
        return super().parse_args(ctx, args)


app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (tune, emit, check, diff, bench, report, show):
    app.command(cls=_Command)(command)


def _print_version(asked: bool) -> None:
    if asked:
        tell(f"tilefit {__version__}")
        raise typer.Exit


@app.callback()
def _overview(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Tune GPU kernels for MLA layers, and emit the winners as a Python package.

    Exit status: 0 fine, 1 a check failed, 2 bad input or no GPU.
    """


def main(arguments: list[str] | None = None) -> None:
    try:
        app(arguments, prog_name="tilefit")
    except UserError as error:
        say(f"error: {error}")
        sys.exit(2)
    except OSError as error:
        say(f"error: {error.filename or 'a file'}: {error.strerror or error}. Check its permissions and free space.")
        sys.exit(2)
