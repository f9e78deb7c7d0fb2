"""Renders the Jinja2 templates in `templates/`, with HTML autoescaping."""

from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jinja2 import Environment


@cache
def _create_environment() -> Environment:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    return Environment(
        loader=PackageLoader("tulkur.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


def render_template(name: str, /, **context: Any) -> str:
    """Render the template `name`. Values are escaped unless the template marks them `safe`."""
    return _create_environment().get_template(name).render(context)
