"""The built-in templates. The model's field types keep their values to one line; `word` escapes the rest."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from exporter.targets.haproxy.escaping import word

_environment = Environment(
    loader=PackageLoader("exporter.targets.haproxy"),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
    auto_reload=False,
)
_environment.filters["word"] = word


def render_template(template: str, /, **variables: Any) -> str:
    return _environment.get_template(template).render(variables)
