"""Imports user-defined functions that are specified as module:function."""

import importlib
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from reid_dist.errors import UserError


def is_import_path(name: str) -> bool:
    """Return whether `name` has the form module:function. Import such a name only if the user supplied it."""
    return ":" in name


def import_function(name: str, key: str) -> Callable[..., Any]:
    """Import the function `name` for the setting `key`. Like `python -m`, also search the working directory."""
    if not re.fullmatch(r"\w+(\.\w+)*:\w+", name):
        raise UserError(f"{key} must reference a function like my_package.nets:build, not '{name}'.")
    module_name, function_name = name.split(":")
    if (working_directory := str(Path.cwd())) not in sys.path:
        sys.path.append(working_directory)
    try:
        function = getattr(importlib.import_module(module_name), function_name, None)
    except ImportError as error:
        raise UserError(f"{key}: cannot import {module_name}: {error}.") from error
    if not callable(function):
        raise UserError(f"{key}: {module_name} has no function {function_name}.")
    return function
