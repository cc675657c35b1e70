"""What `init` gave, which each step records, so that a resume can tell what training changed from what an edit did."""

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from perfkit._compat.treedefs import UndescribableError
from perfkit._text import hash_text
from perfkit.checkpoint import _growth, _hidden, _values
from perfkit.checkpoint._growth import Form, Growth, PythonValue, Structure
from perfkit.checkpoint._outline import Outline
from perfkit.checkpoint._references import References
from perfkit.state import Template, UnsupportedLeafError, template_of_state

# `value_of(position, may_compute)` gives a template's leaf, or None if that takes computing and it may not.
ValueOf = Callable[[int, bool], np.ndarray | None]


class Record(NamedTuple):
    """As a step stores it."""

    digest: str | None = None  # Of the paths, shapes and dtypes that `init` gave. None if it is not known.
    growth: Growth = {}  # noqa: RUF012 - never changed
    statics: Mapping[str, Mapping[str, Any]] = {}  # By address: `saved`, and maybe `initial` and `with_growth`.
    hyperparams: Mapping[str, Any] = {}  # By address, the initial value.
    constants: Mapping[str, str] = {}  # By address, a digest of the arrays in a static value.


class Origin:
    """The structure and static values of the state that a run began with. It keeps none of its leaves alive."""

    def __init__(self, template: Template, outline: Outline) -> None:
        self.structure = Structure.of(template.leaves, outline)
        self.references = References(outline)
        # For the addresses where the outline does not show it: the encoded initial value, or `UNKNOWN`.
        self.statics = _values.mutable_statics(outline, self.references)
        self.constants = _hidden.digests(_hidden.search(_hidden.holders_in(outline), template.objects))
        self.hyperparams: dict[str, Any] = {}
        self.inherited: Record | None = None  # If this is a `like` that has grown already, the record that says how.

    @classmethod
    def of_fresh_state(cls, state: Any) -> "Origin | None":
        """None if it cannot be saved as it is, which `save` explains. The script may save only a part."""
        try:
            template = template_of_state(state)
        except UnsupportedLeafError:
            return None
        outline = Outline(template.graph)
        origin = cls(template, outline)
        for address, node in _values.hyperparams(outline):
            origin.hyperparams[address] = _values.to_json(np.asarray(template.leaves[node.part.position]))
        return origin

    @functools.cached_property
    def digest(self) -> str:
        """Static values are left out, as an edit to one leaves the structure as it is."""
        outline, forms, _ = self.structure
        leaves = [(address, *_portable(forms[node.part.position])) for address, node in outline.slots]
        return hash_text(json.dumps(leaves))


def _portable(form: Form) -> tuple[tuple[int, ...], str]:
    """On a mesh, `init`'s NumPy arrays become JAX's."""
    if isinstance(form.dtype, PythonValue):
        return form.shape, form.dtype.value
    is_numeric = isinstance(form.dtype, np.dtype)
    return form.shape, str(jax.dtypes.canonicalize_dtype(form.dtype) if is_numeric else form.dtype)


def record(origin: Origin | None, now: Structure) -> tuple[Record, list[str]]:
    """For a state that is being saved. Also gives warnings, of what a resume will not get back by itself."""
    if origin is None:
        return Record(statics=_values.numbers(now.outline)), []
    before = origin.structure.outline
    digest: str | None = origin.digest
    obstacle = None
    try:
        growth, replaced, lost = _growth.between(origin.structure, now, origin.references)
    except UndescribableError as error:
        growth, replaced, lost = _growth.Changes({}, set(), [])
        obstacle = str(error)
    if origin.inherited is not None and growth:
        obstacle = "it has grown again since it was restored into a `like` that had grown already"
    elif origin.inherited is not None:
        digest, growth = origin.inherited.digest, origin.inherited.growth
    statics, lost_values = _values.record(before, origin.statics, now.outline, replaced, origin.references)
    warnings = [
        f"{address} has changed since `init`, but a checkpoint cannot hold that. Keep it in a variable, or in `extra`."
        for address in lost + lost_values
    ]
    if obstacle is not None:
        digest, growth = None, {}
        warnings.append(
            f"The state has grown in a way that a checkpoint cannot describe: {obstacle}. Its values are saved, but to "
            "resume, `init` or `like` must give the grown structure."
        )
    hyperparams = _values.numbers_turned_arrays(before, now.outline) | origin.hyperparams
    return Record(digest, growth, statics, hyperparams), warnings
