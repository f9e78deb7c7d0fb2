"""Loads a user-defined function that an option names."""

import runpy
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

from tulkur.errors import TulkurError


def load_function(name: str, flag: str, built_in_names: str = "") -> Callable[..., Any]:
    """Import the function `name`, written as `module:function` or `file.py:function`.

    Args:
        name: The value of the option.
        flag: The option's flag, for the error message.
        built_in_names: Other values that the option accepts, for the error message, with a
            trailing separator: "bleu, chrf, ".
    """
    module_name, _, function_name = name.rpartition(":")
    try:
        if not module_name:
            raise ValueError("no such name")
        if module_name.endswith(".py"):
            function = runpy.run_path(module_name)[function_name]
        else:
            function = resolve_name(name)
        if not callable(function):
            raise ValueError(f"{function_name} is not a function")
    except (ImportError, AttributeError, KeyError, ValueError, OSError) as error:
        raise TulkurError(
            f"{flag} {name}: {error}. Use {built_in_names}module:function or file.py:function."
        ) from None
    return function
