"""A name in a traceback or a search leads to one place."""

import ast
from collections import Counter

from tests.sandbox import ROOT

SOURCES = [path for path in (ROOT / "exporter").rglob("*.py") if "templates" not in path.parts]


def repeated(names):
    return sorted(name for name, count in Counter(names).items() if count > 1)


def test_no_two_modules_share_a_name():
    assert repeated(path.name for path in SOURCES) == ["__init__.py"]


def test_no_two_classes_share_a_name():
    statements = (each for path in SOURCES for each in ast.parse(path.read_text()).body)
    assert repeated(each.name for each in statements if isinstance(each, ast.ClassDef)) == []
