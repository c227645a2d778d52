"""Prints the parameters of functions, classes and methods: all public ones, or those named on standard input."""

import inspect
import json
import pkgutil
import sys
from contextlib import suppress
from importlib import import_module

import exporter


def public_names():
    for found in pkgutil.walk_packages(exporter.__path__, "exporter."):
        for name, value in vars(import_module(found.name)).items():
            if name.startswith("_") or not callable(value) or getattr(value, "__module__", "") != found.name:
                continue
            yield f"{found.name}:{name}"
            for member, method in vars(value).items() if inspect.isclass(value) else ():
                if not member.startswith("_") and (inspect.isroutine(method) or isinstance(method, property)):
                    yield f"{found.name}:{name}.{member}"


def parameters(value):
    try:
        found = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):  # a property, or a plain exception
        return []
    return [(each.name, each.kind.name, each.default is not each.empty or "VAR" in each.kind.name) for each in found]


if __name__ == "__main__":
    described = {}
    for name in list(public_names()) if "--all" in sys.argv else json.load(sys.stdin):
        with suppress(ImportError, AttributeError):
            described[name] = parameters(pkgutil.resolve_name(name))
    json.dump(described, sys.stdout)
