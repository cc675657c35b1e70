"""What `init` gave, which each step records, so that a resume can tell what training changed from what an edit did.

`Origin` remembers the state that a run began with. At a save, `record_origin` compares the state with it. `_growth`
covers the structure, and this file the values that both training and an edit can change: static ones, and Optax's
injected hyperparameters. `_resuming` applies the resulting `OriginRecord`.
"""

import functools
import json
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, NotRequired, TypedDict

import jax
import numpy as np

from perfkit._compat.treedefs import UndescribableError
from perfkit._text import hash_text
from perfkit.checkpoint import _hidden
from perfkit.checkpoint._growth import Growth, LeafForm, PythonValue, Structure, StructureChanges, find_growth
from perfkit.checkpoint._outline import OutlineNode, References, StateOutline, may_be_remade
from perfkit.state import Level, Object, Static, Template, is_optax_state

UNKNOWN = ["unknown"]  # Stands for a value that could not be encoded, or was not recorded.
_MAX_HYPERPARAM_SIZE = 4096
_MODES = (".deterministic", ".use_running_average", ".decode", ".inference")

# `value_of(position, may_compute)` gives a template's leaf, or None if that takes computing and it may not.
ValueOf = Callable[[int, bool], np.ndarray | None]


class StaticEntry(TypedDict):
    """What a step stores of one static value. The values are encoded by `References`."""

    saved: Any
    initial: NotRequired[Any]  # What `init` gave, if that is known.
    with_growth: NotRequired[bool]  # It holds only for the grown structure, as the length of an `nnx.List` does.


class OriginRecord(NamedTuple):
    """How a saved state differs from what `init` gave. A step stores it by these field names."""

    digest: str | None = None  # Of the paths, shapes and dtypes that `init` gave. None if it is not known.
    growth: Growth = {}  # noqa: RUF012 - never changed
    statics: Mapping[str, StaticEntry] = {}  # By address.
    hyperparams: Mapping[str, Any] = {}  # By address, the initial value.
    constants: Mapping[str, str] = {}  # By address, a digest of the arrays in a static value.


class Origin:
    """The structure and static values of the state that a run began with. It keeps none of its leaves alive."""

    def __init__(self, template: Template, outline: StateOutline) -> None:
        self.structure = Structure.of(template.leaves, outline)
        self.references = References(outline)
        # For the addresses where the outline does not show it: the encoded initial value, or `UNKNOWN`.
        self.statics = _mutable_statics(outline, self.references)
        hidden_arrays = _hidden.search(_hidden.holders_in(outline), template.objects)
        self.constants = _hidden.digests(hidden_arrays)
        self.hyperparams: dict[str, Any] = {}
        # If this is a `like` that has grown already, the record that says how.
        self.inherited: OriginRecord | None = None

    @classmethod
    def of_fresh_state(cls, template: Template) -> "Origin":
        """The origin of a new run."""
        outline = StateOutline(template.graph)
        origin = cls(template, outline)
        for address, node in injected_hyperparams(outline):
            origin.hyperparams[address] = hyperparam_to_json(np.asarray(template.leaves[node.part.position]))
        return origin

    @functools.cached_property
    def digest(self) -> str:
        """A digest of the leaves' addresses, shapes and dtypes. An edit to a static value leaves it as it is."""
        forms = self.structure.forms
        leaves = []
        for address, node in self.structure.outline.slots:
            form = forms[node.part.position]
            if form.dtype is not PythonValue.POSITION:
                leaves.append((address, form.shape, _portable_dtype(form)))
        return hash_text(json.dumps(leaves))


def record_origin(origin: Origin | None, now: Structure) -> tuple[OriginRecord, list[str]]:
    """Compare a state that is being saved with its origin. Also gives warnings of what a resume will not get back."""
    if origin is None:
        return OriginRecord(statics=_record_numbers(now.outline)), []
    before = origin.structure.outline
    obstacle = None
    try:
        changes = find_growth(origin.structure, now, origin.references)
    except UndescribableError as error:
        changes = StructureChanges({}, set(), [])
        obstacle = str(error)

    digest: str | None = origin.digest
    growth = changes.growth
    if origin.inherited is not None and growth:
        obstacle = "it has grown again since it was restored into a `like` that had grown already"
    elif origin.inherited is not None:
        digest = origin.inherited.digest
        growth = origin.inherited.growth

    statics, lost_values = _record_statics(before, origin.statics, now.outline, changes.replaced, origin.references)
    warnings = [
        f"{address} has changed since `init`, but a checkpoint cannot hold that. Keep it in a variable, or in `extra`."
        for address in changes.lost + lost_values
    ]
    if obstacle is not None:
        digest = None
        growth = {}
        warnings.append(
            f"The state has grown in a way that a checkpoint cannot describe: {obstacle}. Its values are saved, but to "
            "resume, `init` or `like` must give the grown structure."
        )
    hyperparams = numbers_turned_arrays(before, now.outline) | origin.hyperparams
    return OriginRecord(digest, growth, statics, hyperparams), warnings


def _portable_dtype(form: LeafForm) -> str:
    """The dtype's name as JAX would have it, since on a mesh `init`'s NumPy arrays become JAX's."""
    if isinstance(form.dtype, PythonValue):
        return form.dtype.value
    if isinstance(form.dtype, np.dtype):
        return str(jax.dtypes.canonicalize_dtype(form.dtype))
    return str(form.dtype)


def _is_number(node: OutlineNode) -> bool:
    """Whether it is a Python number among a pytree's leaves, which for a static node means in a module."""
    return type(node.part.value) in (int, float, complex) and type(node.parent) is Level


def _record_numbers(outline: StateOutline) -> dict[str, StaticEntry]:
    encode = References(None).encode
    return {address: {"saved": encode(node.part.value)} for address, node in outline.statics if _is_number(node)}


def encode_or_unknown(value: Any, references: References) -> Any:
    """Encode a static value, or give `UNKNOWN` if that cannot be done."""
    try:
        return references.encode(value)
    except UndescribableError:
        return UNKNOWN


def are_equal(first: Any, second: Any) -> bool:
    """Compare two encoded values as JSON text. To Python, `True` is 1 and NaN is not itself."""
    return json.dumps(first) == json.dumps(second)


def _mutable_statics(outline: StateOutline, references: References) -> dict[str, Any]:
    """Encode the static lists, dictionaries and sets as they are now, since training may change them in place."""
    values = {address: node.part.value for address, node in outline.statics}
    mutable = [address for address, value in values.items() if type(value) in (list, dict, set)]
    return {address: encode_or_unknown(values[address], references) for address in mutable}


def _record_statics(
    before: StateOutline,
    initials: Mapping[str, Any],
    now: StateOutline,
    replaced: Collection[str],
    references: References,
) -> tuple[dict[str, StaticEntry], list[str]]:
    """Record every number, and each other static value that has changed.

    Also lists the addresses of the changed ones that cannot be encoded.
    """
    entries = _record_numbers(now)
    lost = []
    for address, node in now.statics:
        old = before.nodes.get(address)
        if old is None or type(old.part) is not Static or address in replaced:
            continue
        if type(node.part.value) is bool and _is_mode(now, address, replaced):
            continue
        if address not in entries and address not in initials and node.part == old.part:
            continue
        saved = encode_or_unknown(node.part.value, references)
        if address in initials:
            initial = initials[address]
        else:
            initial = encode_or_unknown(old.part.value, references)
        if saved == UNKNOWN:
            if node.part != old.part and not may_be_remade(old.part.value, node.part.value):
                lost.append(address)
        elif address in entries or not are_equal(saved, initial):
            entries[address] = {"saved": saved, "initial": initial}
            if type(node.parent) is Object and _has_grown(before, now, node.parent_address):
                entries[address]["with_growth"] = True
    return entries, lost


def _is_mode(now: StateOutline, address: str, replaced: Collection[str]) -> bool:
    """Whether a flag may be a mode, such as training or evaluation. A mode is not recorded.

    A script that saves after evaluating or sampling still expects to resume in the mode that `init` sets. Any flag
    may be such a mode, except one like `use_bias`, which has changed along with its module's variables.
    """
    owner = now.nodes[address].parent_address
    return address.endswith(_MODES) or not any(owner + key in replaced for key in now.nodes[owner].keys)


def numbers_turned_arrays(before: StateOutline, now: StateOutline) -> dict[str, Any]:
    """By address, the initial values of the numbers that a `jax.jit` has returned as arrays."""
    initials = {}
    for address, _ in now.slots:
        old = before.nodes.get(address)
        if old is not None and type(old.part) is Static and _is_number(old):
            initials[address] = hyperparam_to_json(np.asarray(old.part.value))
    return initials


def _has_grown(before: StateOutline, now: StateOutline, address: str) -> bool:
    return address in before.nodes and before.nodes[address].keys != now.nodes[address].keys


def injected_hyperparams(outline: StateOutline) -> list[tuple[str, OutlineNode]]:
    """List the leaves that `optax.inject_hyperparams` holds, with their addresses."""
    tables = tuple(
        f"{address}.hyperparams["
        for address, node in outline.nodes.items()
        if type(node.part) is Level and is_optax_state(node.part.cls) and ".hyperparams" in node.keys
    )
    return [(address, node) for address, node in outline.slots if address.startswith(tables)]


def hyperparam_to_json(value: np.ndarray) -> Any:
    """Encode a hyperparameter, or give `UNKNOWN`. A float of any width is exact as a Python float."""
    if value.size > _MAX_HYPERPARAM_SIZE or value.dtype.kind in "cSU":
        return UNKNOWN
    return value.tolist()
