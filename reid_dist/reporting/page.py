"""Renders the HTML templates."""

import re
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from reid_dist.storage.files import write_atomically
from reid_dist.storage.training_history import UNKNOWN_DATA_WARNING


def write_page(path: Path, template: str, **content: Any) -> None:
    """Render `template` with HTML-escaped `content`, and write the result to `path` atomically."""
    templates = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined)
    templates.globals["unknown_data_warning"] = UNKNOWN_DATA_WARNING
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(templates.get_template(template).render(**content), "utf-8", "replace")


def redact_paths(value: Any) -> Any:
    """Reduce each path in `value` to its last component, because reports are shared."""
    if isinstance(value, list | tuple):
        return [redact_paths(item) for item in value]
    return re.sub(r"(?s)[^\s'\"(/]*/(.*/)?(?=[^/])", "", value.rstrip("/")) if isinstance(value, str) else value
