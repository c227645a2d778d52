"""The command's entry point."""

import os
import sys
from importlib import import_module
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from exporter.errors import ExporterError
from exporter.garbage import HARDLY_EVER, collect_as_usual, collect_less
from exporter.model.findings import plain

# Each command is the function of its name in a module of this folder.
_COMMANDS = {
    "plan": ("plan", "Show what `pulumi up` would change."),
    "preview": ("project", "Show the plan, and Pulumi's preview of what differs."),
    "explain": ("fleet", "Say where a request goes, or why an object is not served."),
    "routes": ("fleet", "List what every cluster serves."),
    "render": ("fleet", "Write the keys and the balancers' files as a tree for Git."),
    "sync": ("sync", "Do what `pulumi up` would, for only what has changed."),
    "watch": ("watch", "Publish each change of the cluster at once."),
    "drain": ("fleet", "Take the stack's cluster out of traffic."),
    "undrain": ("fleet", "Put a drained cluster back into traffic."),
    "prune": ("sync", "List or remove this cluster's keys that nothing claims."),
    "init": ("project", "Write a Pulumi project, or add a stack to one."),
    "upgrade": ("project", "Pin a project to this version."),
    "doctor": ("project", "Check what a first run needs."),
    "stacks": ("project", "List the project's stacks."),
    "agent": ("agent", "Serve one balancer on this host."),
    "keygen": ("agent", "Make a balancer's pair of keys."),
}


class _Commands(TyperGroup):
    """Loads only the command that runs, so that `plan` does not wait for Pulumi, nor the agent for the planner."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.commands = {name: TyperCommand(name, help=summary) for name, (_, summary) in _COMMANDS.items()}

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        name, _, rest = super().resolve_command(ctx, args)
        if name is None:
            return None, None, rest
        alone = typer.Typer(add_completion=False, rich_markup_mode=None)
        alone.command(name)(getattr(import_module(f"exporter.cli.{_COMMANDS[name][0]}"), name))
        return name, typer.main.get_command(alone), rest


app = typer.Typer(
    name="service-exporter",
    cls=_Commands,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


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
