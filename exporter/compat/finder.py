"""The import hook that answers for the old paths."""

import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from exporter.compat.old_names import MODULES, NAMES, PACKAGES

_ROOT = "exporter."


def install() -> None:
    sys.meta_path.insert(0, _OldPaths())


def _home(old_module: str, name: str) -> tuple[ModuleType, str]:
    """The module that has the name now, and what it is called there."""
    if name in NAMES.get(old_module, ()):
        module, _, name = NAMES[old_module][name].partition(":")
    elif old_module in MODULES and not name.startswith("__"):
        module = MODULES[old_module]
    else:
        raise AttributeError(f"module '{_ROOT}{old_module}' has no attribute {name!r}")
    return import_module(_ROOT + module), name


def _look_up(old_module: str, name: str) -> Any:
    return getattr(*_home(old_module, name))


class _Forwarder(ModuleType):
    """Stands for a module that is gone. Assignments go on to the new one, so that patching it still works."""

    def __getattr__(self, name: str) -> Any:
        return _look_up(self.__name__.removeprefix(_ROOT), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("__"):
            super().__setattr__(name, value)
        else:
            setattr(*_home(self.__name__.removeprefix(_ROOT), name), value)


class _WithOldNames(SourceFileLoader):
    """Loads a module that is still there, but has lost some names."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module)["__getattr__"] = partial(_look_up, module.__name__.removeprefix(_ROOT))


class _OldPaths(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        old = fullname.removeprefix(_ROOT)
        if old == fullname or not (old in MODULES or old in NAMES or old in PACKAGES):
            return None
        spec = PathFinder.find_spec(fullname, path)
        if spec is None or spec.origin is None:
            return ModuleSpec(fullname, self, is_package=old in PACKAGES)
        spec.loader = _WithOldNames(fullname, spec.origin)
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return None if spec.name.removeprefix(_ROOT) in PACKAGES else _Forwarder(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """There is no code to run: names are looked up as they are used."""
