"""Rendering the HTML templates, with users' text escaped."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jinja2

from wmeval_sdk.reporting.notes import list_display_notes
from wmeval_sdk.reporting.tables import ARROWS, format_estimate
from wmeval_sdk.text import escape_control_characters


def _escape_value(value: Any) -> Any:
    """Escape the control characters of a value that the template prints. Its macros return markup, which is kept."""
    return value if hasattr(value, "__html__") else escape_control_characters(str(value), keep_newlines=True)


def render_template(name: str, filters: Mapping[str, Callable[..., Any]] | None = None, **variables: Any) -> str:
    """Render the template `name` of this package, with additional Jinja `filters`."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=_escape_value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= filters or {}
    environment.globals |= {
        "list_display_notes": list_display_notes,
        "format_estimate": format_estimate,
        "arrows": ARROWS,
    }
    return environment.get_template(name).render(variables)
