"""Weights in and out of safetensors files and runs. Internal to perfkit.

`_sources` opens a file, a folder or a run as `Tensor`s by name, none of them read yet. `_naming` turns names into
paths and back, `_stacking` goes between listed and stacked layers, and `_matching` gives each leaf of a state its
tensor. `_loading` and `_saving` have the public functions, and `_safetensors` the file format.
"""

from typing import TYPE_CHECKING

from perfkit._lazy import lazy_exports

if TYPE_CHECKING:
    from perfkit.weights._loading import WeightsReport, load_weights
    from perfkit.weights._saving import export_step, save_weights
    from perfkit.weights._sources import local_file

__getattr__, __dir__ = lazy_exports(globals())
