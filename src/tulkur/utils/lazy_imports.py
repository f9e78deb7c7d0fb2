"""Deferring imports that cost more than a short command takes."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any


class LazyModule:
    """A module that is imported when one of its attributes is first read."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        # Introspection must not trigger the import. Importing a submodule reads `__path__`.
        if attribute.startswith("_") and attribute != "__path__":
            raise AttributeError(attribute)
        if sys.modules.get(self._name) is self:
            del sys.modules[self._name]
        return getattr(import_module(self._name), attribute)


@contextmanager
def defer_imports(*names: str) -> Iterator[None]:
    """Make `import name` yield a `LazyModule` inside the block, unless it is already imported.

    This is for a library that imports a slow module which its callers here never reach.
    """
    placeholders: dict[str, Any] = {name: LazyModule(name) for name in names}
    for name, placeholder in placeholders.items():
        sys.modules.setdefault(name, placeholder)
    try:
        yield
    finally:
        for name, placeholder in placeholders.items():
            if sys.modules.get(name) is placeholder:
                del sys.modules[name]
