"""Packages whose exports are imported on first use.

A package lists its interface once, as the imports under `if TYPE_CHECKING:` in its `__init__.py`. Type checkers and
editors read them there, and so does this module.
"""

import dis
import functools
import importlib
from collections.abc import Callable
from types import CodeType
from typing import Any


def lazy_exports(package: dict[str, Any]) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The `__getattr__` and `__dir__` of the package that has these globals."""
    package_name = package["__name__"]

    @functools.cache
    def homes() -> dict[str, str]:
        # The bytecode, because an installation need not have the source.
        return _imported_names(package["__spec__"].loader.get_code(package_name))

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


def _imported_names(code: CodeType) -> dict[str, str]:
    """The module of each name in the `from ... import ...` statements of `code`, whether or not they run."""
    homes = {}
    module = ""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            module = instruction.argval
        elif instruction.opname == "IMPORT_FROM" and module not in ("typing", __name__):
            homes[instruction.argval] = module
    return homes
