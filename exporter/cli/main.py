"""The command's entry point."""

import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from exporter.cli import project, reading, running
from exporter.errors import ExporterError
from exporter.garbage import HARDLY_EVER, collect_as_usual, collect_less
from exporter.model.findings import plain

app = typer.Typer(
    name="service-exporter",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (
    reading.plan,
    reading.preview,
    reading.explain,
    reading.routes,
    reading.render,
    running.sync,
    running.watch,
    running.drain,
    running.undrain,
    running.prune,
    project.init,
    project.upgrade,
    project.doctor,
    project.stacks,
    running.agent,
    project.keygen,
):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"service-exporter {version('service-exporter')}")
        raise typer.Exit


@app.callback()
def _root(
    context: typer.Context,
    _: Annotated[bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print it.")] = False,
) -> None:
    """Publish Kubernetes Services and Nodes to Consul, and serve them from your own load balancers.

    \b
    Examples:
      service-exporter plan --set clusterId=prod --offline
      service-exporter explain shop/web --stack prod
      service-exporter init my-fleet --stack prod

    Exit codes: 0 done, 1 failed or stopped by a guard, 2 changes found (with --detailed-exitcode or --check).
    """
    if context.invoked_subcommand == "watch":  # It runs for months, and would keep its garbage for longer.
        collect_as_usual()


def main() -> None:
    collect_less(HARDLY_EVER)
    try:
        sys.exit(app(standalone_mode=False))
    except ExporterError as error:
        for problem in error.problems:
            print("error:", "\n".join(map(plain, problem.split("\n"))), file=sys.stderr)
    except MemoryError as error:
        error.__traceback__ = None  # It holds what filled the memory, and the message needs a little.
        print("error: out of memory; allow this process more, or give it less to read", file=sys.stderr)
    except typer.Abort:
        print("error: interrupted", file=sys.stderr)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        print(plain(f"error: {error.filename or 'system'}: {error.strerror or error}"), file=sys.stderr)
    except typer.TyperException as error:
        # Left to Typer, a usage error would exit 2, which a pipeline takes for "changes found".
        error.show()  # type: ignore[attr-defined]
    sys.exit(1)
