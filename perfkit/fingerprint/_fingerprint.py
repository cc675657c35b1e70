"""The code and values that a trace depends on.

A fingerprint starts from the function and the static parts of its arguments. Each time a piece of
user code starts to run, and before it can change anything, the fingerprint takes in the globals,
closure variables, defaults and attributes that this code names. A later process checks it by
replaying the same list of code over its own objects, without running any of it.

Everything is recorded as it was before the trace, since that is how the later process finds it. Code can only
change an object that it has got hold of, and by then the fingerprint has taken that object in.
"""

import contextlib
import importlib
import importlib.util
import inspect
import os
import platform
import sys
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from perfkit._compat import insides, tracing
from perfkit._text import hash_text
from perfkit.fingerprint import _access, _bytecode, _libraries, _origins, _patches
from perfkit.fingerprint._access import MISSING, original_of
from perfkit.fingerprint._bytecode import bytecode_digest, summarize_bytecode
from perfkit.fingerprint._determinism import DeterminismCheck
from perfkit.fingerprint._digests import Digester, Function, Namespace, is_plain_instance
from perfkit.fingerprint._guards import Guards
from perfkit.fingerprint._libraries import LibraryUse
from perfkit.fingerprint._members import Members, Shortcut
from perfkit.fingerprint._origins import CodeOrigin

# The entries of `Guards.ran` that are neither code nor a library's module.
_REFLECTION = "reflection"
_WHOLE_CONFIGS = "whole configs"
_BASE_CLASS = "the base class "
_ENVIRONMENT = "the environment variable "


class _Body(NamedTuple):
    """Code, with the variables that it would see."""

    label: str
    code: types.CodeType
    namespace: dict[str, Any]
    cells: Mapping[str, Any]  # The values of its closure variables.
    defaults: Any


def starting_point(roots: Mapping[str, Any]) -> dict[str, Any]:
    """The roots of a fingerprint: `roots`, JAX's ambient contexts and the version of Python."""
    contexts = {f"JAX's {name}": value for name, value in tracing.contexts().items()}
    return {**roots, **contexts, "Python": (platform.python_implementation(), sys.version_info[:3])}


class Fingerprint:
    """A digest of each thing that a trace depends on, by a readable label.

    While tracing, `_watch` calls the `on_...` methods, and `guards` gives the result. To check stored guards, make a
    fingerprint of the same roots, `replay` their `ran`, and compare. If `uncacheable_reason` is set, neither may be
    relied on.
    """

    def __init__(self, roots: Mapping[str, Any], array_hashes: dict[int, tuple[Any, str]]) -> None:
        """Digest `roots`, which are by label. Fingerprints of the same moment may share `array_hashes`."""
        self.uncacheable_reason: str | None = None  # The first reason why the trace cannot be skipped next time.
        self._digester = Digester(array_hashes)
        self._items: dict[str, str] = {}
        self._ran: dict[str, None] = {}  # An ordered set of keys, which becomes `Guards.ran`.
        self._bodies: dict[str, list[_Body]] = {}
        self._keys: dict[int, str] = {}  # By the identity of a code object that `_bodies` keeps alive.
        self._members = Members(self._digester, self._record)
        self._fetches_loggers = False
        self._describer = _patches.PlaceDescriber()
        self._library_use = LibraryUse()
        self._determinism = DeterminismCheck()
        self._packages: set[str] = set()
        self._digester.named.update(("jax", "numpy", "perfkit"))
        with self._updating():
            for label, value in roots.items():
                self._record(label, value)
        self.start = hash_text(ascii(sorted(self._items.items())))

    def guards(self) -> Guards:
        """What has been recorded so far, in the form that is stored."""
        return Guards(self.start, tuple(self._ran), dict(self._items))

    @property
    def reads_whole_configs(self) -> bool:
        """Whether every entry of OmegaConf's and Pydantic's objects counts already."""
        return self._members.reads_whole_configs

    def mark_uncacheable(self, reason: str) -> None:
        """Note that the trace cannot be skipped next time. The first reason is kept."""
        if not self.uncacheable_reason:
            self.uncacheable_reason = reason

    def on_run(self, code: types.CodeType) -> bool:
        """Record what `code` reads. False if nothing that the fingerprint holds leads to this code."""
        key = self._keys.get(id(code))
        if key is not None:
            self.replay([key])
        return key is not None

    def assume_run(self, code: Sequence[types.CodeType]) -> None:
        """Record all that `code` may read, for code that runs where it cannot be watched, as inside the compiler.

        Whatever a watch could have reported counts as having happened: any code of the libraries in reach may run,
        and may read the user's objects without naming their attributes.
        """
        self._assume_libraries_run()
        if code:
            self.on_config_method()
            self.on_reflection()
        for piece in code:
            if id(piece) not in self._keys:
                self._assume_libraries_run()
            if not self.on_run(piece):
                self.mark_uncacheable(f"compiling runs {piece.co_qualname}, which the fingerprint does not reach")
            for name in sorted(_origins.WATCHED_METHODS.intersection(piece.co_names)):
                self.mark_uncacheable(f"{piece.co_qualname} uses {name}, which cannot be checked again")
        self._assume_libraries_run()
        self.on_trace_end()

    def _assume_libraries_run(self) -> None:
        with self._updating():
            self._pass_on_library_values()
            self.replay(self._library_use.keys_in_reach())

    def assume_all_run(self) -> list[types.CodeType]:
        """`assume_run` for all the user's code that the roots lead to, which it returns."""
        code: list[types.CodeType] = []
        self.assume_run(code)  # The roots may all be a library's, and lead to the user's code only through a patch.
        while waiting := [bodies for key, bodies in self._bodies.items() if key not in self._ran]:
            found = [bodies[0].code for bodies in waiting]
            self.assume_run(found)
            code += found
        return code

    def on_call(self, frame: types.FrameType) -> None:
        """Look at the arguments of one call of code that `on_run` has accepted."""
        if self.uncacheable_reason is None:
            with self._failing_safely():
                self._determinism.on_call(frame, has_met_sets=self._digester.has_met_sets)

    def on_library_run(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """Note that code of a library's ran, so that patches to what it uses count."""
        self._library_use.add_code(code, namespace)

    def on_reflection(self) -> None:
        """Something read attributes without naming them, so all of them count."""
        self.replay([_REFLECTION])

    def on_config_method(self) -> None:
        """OmegaConf or Pydantic did more than hand out an attribute, so all that their objects hold counts."""
        self.replay([_WHOLE_CONFIGS])

    def on_new_dataclass(self, cls: type) -> None:
        """The trace makes a dataclass, which takes fields and defaults from its bases without naming them."""
        if any(scope.owner is cls for scope in self._members.scopes):
            self.mark_uncacheable(f"the step turns {cls.__qualname__} into a dataclass; decorate it outside the step")
        for base in *cls.__mro__[1:], *inspect.getmro(type(cls)):
            if _origins.origin_of_module(base.__module__) is CodeOrigin.USER:
                self.replay([_BASE_CLASS + base.__qualname__])

    def on_environment_read(self, variable: str) -> None:
        """Record an environment variable that a config reads."""
        self.replay([_ENVIRONMENT + variable])

    def look_for_patches(self) -> None:
        """Search the libraries for code of the user's. This is for code that nothing else leads to."""
        with self._updating():
            self._pass_on_library_values()
            self.replay(self._library_use.keys_of_patches())

    def _pass_on_library_values(self) -> None:
        while self._digester.library_values:
            self._library_use.add_value(self._digester.library_values.pop())

    def on_trace_end(self) -> None:
        """Record the parts of libraries that the trace used, and check that it is deterministic."""
        if self.uncacheable_reason is not None:
            return
        with self._updating():
            self._pass_on_library_values()
            self.replay(self._library_use.new_keys(self._members.names))
            members = [scope.members for scope in self._members.scopes]
            reason = self._determinism.why_unrepeatable(members, self._digester.values_met())
            if reason:
                self.mark_uncacheable(reason)

    def replay(self, keys: Iterable[str]) -> None:
        """Record what each of these entries of `Guards.ran` reads now, without running any of the code."""
        for key in keys:
            if key in self._ran:
                continue
            self._ran[key] = None
            with self._updating():
                if key == _REFLECTION:
                    self._members.reflect()
                elif key == _WHOLE_CONFIGS:
                    self._members.read_whole_configs()
                elif key.startswith(_BASE_CLASS):
                    self._members.read_whole_class(key.removeprefix(_BASE_CLASS))
                elif key.startswith(_ENVIRONMENT):
                    self._record(key, os.environ.get(key.removeprefix(_ENVIRONMENT)))
                elif key.startswith(_patches.KEY_PREFIX):
                    self._add_library_module(key)
                else:
                    for body in list(self._bodies.get(key, ())):
                        self._enter(body)

    @contextlib.contextmanager
    def _updating(self) -> Iterator[None]:
        """Wraps each addition, and afterwards takes in all that the addition led to."""
        with self._failing_safely():
            yield
            self._add_discovered()
            if self._fetches_loggers and not self._members.names.isdisjoint(insides.LOGGER_SETTINGS):
                self.mark_uncacheable("the step calls getLogger, and may read the level or state of that logger")

    @contextlib.contextmanager
    def _failing_safely(self) -> Iterator[None]:
        """Turn an exception into a reason not to skip the trace."""
        try:
            yield
        except Exception as error:  # noqa: BLE001 - arbitrary objects can raise anything, and tracing is always safe
            self.mark_uncacheable(f"fingerprinting failed with {type(error).__name__}: {error}")

    def _record(self, label: str, value: Any, reader: str = "the step", *, is_read: bool = True) -> None:
        """Add one item. Without `is_read`, a value that cannot be checked again does not make the trace uncacheable."""
        text, unverifiable = self._digester.digest(value)
        # Two things can have one label, as a class and the class that redefines it do. Both count.
        self._items[label] = hash_text(self._items.get(label, "") + text)
        if unverifiable and is_read:
            if not label.endswith(unverifiable.rpartition(".")[2]):
                label += f" ({unverifiable})"
            self.mark_uncacheable(f"{reader} uses {label}, which cannot be checked again")

    def _add_discovered(self) -> None:
        """Take in the functions, namespaces and libraries that the digester has met, until none is left."""
        digester = self._digester
        while self._members.drop_shortcuts() or digester.discovered or digester.named:
            while digester.discovered:
                found = digester.discovered.popleft()
                if isinstance(found, Function):
                    self._add_function(found)
                elif isinstance(found, Namespace):
                    self._members.add_scope(found)
                else:
                    self._members.add_abstract_class(found)
            named = digester.named
            digester.named = set()
            if not named.isdisjoint(_origins.REFLECTIVE_NAMES):
                self._members.reflect()
            self._fetches_loggers |= "logging.getLogger" in named
            self._check_rank(name.rpartition(".")[2] for name in named)
            libraries = {_origins.package_of(name) for name in named} & _origins.LIBRARIES
            for package in sorted(libraries - self._packages):
                self._add_library(package)

    def _add_library(self, package: str) -> None:
        self._packages.add(package)
        self._record(f"the installed {package}", _libraries.files_digest(package))
        for name, value in insides.ambient_state(package).items():
            self._record(f"{package}'s {name}", value)

    def _add_library_module(self, key: str) -> None:
        state = self._describer.describe(key)
        self._record(f"the library module {state.module}", state.digest)
        for place, value in state.foreign:
            self._record(f"the patched {place}", value)
        for primitive in state.foreign_lowerings:
            self.mark_uncacheable(
                f"the lowering rule of {primitive} is replaced, and perfkit cannot watch a lowering; "
                "call the replacement from the step instead"
            )

    def _check_rank(self, names: Iterable[str]) -> None:
        """Make the fingerprint specific to this process if one of the names can tell processes apart."""
        if not _origins.RANK_NAMES.isdisjoint(names):
            self._record("jax.process_index()", jax.process_index())

    def _add_function(self, found: Function) -> None:
        label, function = found
        cells = self._digester.closure(function)
        self._digester.variables(function.__globals__)
        home = self._digester.label(function.__globals__, str(function.__globals__.get("__name__")))
        self._record(f"the code of {label}", (bytecode_digest(function.__code__), home))
        defaults = function.__defaults__, function.__kwdefaults__
        self._add_body(_Body(label, function.__code__, function.__globals__, cells, defaults))

    def _add_body(self, body: _Body) -> None:
        """Make code known, so that `on_run` accepts it."""
        key = self._keys.setdefault(id(body.code), f"{body.code.co_qualname} {bytecode_digest(body.code)}")
        self._bodies.setdefault(key, []).append(body)
        # Python remembers the answers of such a hook, so a trace can depend on it without running it.
        if key in self._ran or "__subclasshook__" in body.code.co_qualname:
            self._enter(body)

    def _enter(self, body: _Body) -> None:
        """Record all that the code names, and make the code nested in it known."""
        summary = summarize_bytecode(body.code)
        reader = body.code.co_qualname
        if any(body.defaults):
            self._record(f"the defaults of {body.label}", body.defaults, reader)
        self._members.rebound |= summary.rebinds
        names = set(summary.names)
        for read in summary.reads:
            names.update(self._read(body, read))
        for statement in summary.imports:
            self._import(body, statement)
        has_template = any(isinstance(constant, str) and "{" in constant for constant in body.code.co_consts)
        formats_blindly = "format" in names and not has_template  # A template can name attributes.
        if summary.matches_by_position or formats_blindly or not names.isdisjoint(_origins.REFLECTIVE_ATTRIBUTES):
            self._members.reflect()
        for name in sorted(names & _origins.UNCHECKABLE_ATTRIBUTES):
            self.mark_uncacheable(f"{reader} uses {name}, which cannot be checked again")
        self._check_rank(names)
        self._members.add_names(names)
        for constant in body.code.co_consts:
            if isinstance(constant, types.CodeType):
                cells = {name: body.cells[name] for name in constant.co_freevars if name in body.cells}
                self._add_body(_Body(body.label, constant, body.namespace, cells, ()))

    def _read(self, body: _Body, read: _bytecode.Read) -> list[str]:
        """Record one variable. Returns the attribute names on its path that are left to look for."""
        owners: tuple[Any, ...] = ()
        if read.is_global:
            owners = (body.namespace,)
            home = self._digester.label(body.namespace, str(body.namespace.get("__name__")))
            label = f"{home}.{read.name}"
            value = self._digester.variables(body.namespace).get(read.name, MISSING)
            if value is MISSING:
                label = read.name
                value = vars(sys.modules["builtins"]).get(read.name, MISSING)
        elif read.name in body.cells:
            label = f"{body.label}'s {read.name}"
            value = body.cells[read.name]
        else:  # A local of the enclosing function, made during this trace.
            return [step.key for step in read.steps if step.is_attribute]
        if _is_harmless(value, read, body, self._digester):
            self._record(f"{label} in {body.label}", value.__name__)
            arguments = read.arguments or ()
            if len(arguments) > 1 and isinstance(arguments[1], str):  # As in `getattr(config, "rate")`.
                return [arguments[1]]
            return []
        end = self._follow(label, value, read, owners)
        value = end.value
        if original_of(value) is not value:
            value = value.__wrapped__
        self._record(label + end.taken, value, body.code.co_qualname, is_read=False)
        unverifiable = self._digester.digest(value).unverifiable
        if unverifiable:
            self.mark_uncacheable(
                f"{body.code.co_qualname} uses {_show_read(read, unverifiable)}, which cannot be checked again"
            )
        return [step.key for step in end.rest if step.is_attribute]

    def _follow(self, label: str, value: Any, read: _bytecode.Read, owners: tuple[Any, ...]) -> _access.PathEnd:
        """Go down the path of `read` from `value`, and note the objects along it."""
        digester = self._digester
        self._determinism.on_read(read.name, value)
        end = _access.follow(value, read, digester)
        for owner in end.owners:
            self._determinism.on_path_through(owner)
        attributes = [step.key for step in read.steps[: len(end.owners)] if step.is_attribute]
        if attributes:
            self._members.shortcuts.append(Shortcut(read.name, (*owners, *end.owners), attributes))
        # The trace may write to one of these under another name.
        instances = [digester.instance_label(owner) for owner in end.owners if is_plain_instance(type(owner))]
        if instances:
            self._record(f"the objects along {label}{end.taken}", " ".join(instances))
        return end

    def _import(self, body: _Body, statement: _bytecode.Import) -> None:
        """Record the modules that an import statement inside a function binds."""
        name = importlib.util.resolve_name("." * statement.level + statement.module, body.namespace.get("__package__"))
        if _origins.origin_of_module(name) is not CodeOrigin.USER and _origins.is_pure(name):
            importlib.__import__(name, fromlist=statement.members)
        elif name not in sys.modules:
            self.mark_uncacheable(f"{body.code.co_qualname} imports {name} for the first time; import it at the top")
            return
        modules = [name]
        if not statement.members:  # `import a.b` binds `a`.
            modules.append(_origins.package_of(name))
        for module in modules:
            self._record(f"the module {module}", sys.modules[module], body.code.co_qualname)


def _show_read(read: _bytecode.Read, unverifiable: str) -> str:
    """The read as source code, for a message. What cannot be checked follows, unless the code already names it."""
    shown = read.name + "".join(map(str, read.steps))
    texts = [argument for argument in read.arguments or () if isinstance(argument, str)]
    if texts:
        shown += f"({texts[0]!r})"
    if unverifiable.rpartition(".")[2] not in shown:
        shown += f" ({unverifiable})"
    return shown


def _is_harmless(value: Any, read: _bytecode.Read, body: _Body, digester: Digester) -> bool:
    """Whether this use of `getattr`, `hasattr`, `numpy.random` or `hash` is plainly safe, unlike others."""
    arguments = read.arguments or ()
    if (value is getattr or value is hasattr) and not read.steps and len(arguments) > 1:
        owner, name = arguments[:2]
        return isinstance(name, str) or _is_library_module(owner, body, digester)
    if value is sys.modules["numpy"]:
        is_seeded = len(arguments) == 1 and type(arguments[0]) is int
        return is_seeded and tuple(step.key for step in read.steps) in _origins.SEEDED_GENERATORS
    return value is hash and body.code.co_name == "__hash__"


def _is_library_module(argument: Any, body: _Body, digester: Digester) -> bool:
    """Whether it is a library's module, as in `getattr(jax.nn, name)`, which reads nothing of the user's."""
    if type(argument) is not _bytecode.Read:
        return False
    variable = digester.variables(body.namespace).get(argument.name)
    end = _access.follow(variable, argument, digester)
    if end.rest or type(end.value) is not types.ModuleType:
        return False
    return _origins.origin_of_module(end.value.__name__) is CodeOrigin.LIBRARY
