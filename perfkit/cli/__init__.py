"""The `perfkit` command. It has no Python interface."""

from typing import TYPE_CHECKING

from perfkit._lazy import lazy_exports

if TYPE_CHECKING:
    from perfkit.cli._main import main

__getattr__, __dir__ = lazy_exports(globals())
