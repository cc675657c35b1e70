"""Packages whose exports are imported on first use.

A package lists its interface once, as the imports under `if TYPE_CHECKING:` in its `__init__.py`. Type checkers and
editors read them there, and so does this module.
"""

import ast
import functools
import importlib
from collections.abc import Callable
from typing import Any


def lazy_exports(package: dict[str, Any]) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The `__getattr__` and `__dir__` of the package that has these globals."""
    package_name = package["__name__"]

    @functools.cache
    def homes() -> dict[str, str]:
        source = package["__spec__"].loader.get_source(package_name)
        blocks = [statement for statement in ast.parse(source).body if isinstance(statement, ast.If)]
        imports = [statement for block in blocks for statement in block.body if isinstance(statement, ast.ImportFrom)]
        return {alias.name: str(statement.module) for statement in imports for alias in statement.names}

    def load(name: str) -> Any:
        home = homes().get(name)
        if home is None:
            raise AttributeError(f"module {package_name!r} has no attribute {name!r}")
        if home == package_name:
            return importlib.import_module(f"{home}.{name}")
        package[name] = getattr(importlib.import_module(home), name)
        return package[name]

    def names() -> list[str]:
        return list(package.get("__all__") or homes())

    return load, names
