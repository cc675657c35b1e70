"""roads.py VALUE STEPS FOLDER: VALUE reaches each function by another road, and no function reads STEPS."""

import abc
import argparse
import collections
import collections.abc
import contextlib
import contextvars
import copy
import dataclasses
import enum
import functools
import importlib
import inspect
import io
import json
import logging
import operator
import os
import random
import sys
import threading
import time
import types
import warnings
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

import einops
import equinox as eqx
import jax
import jax.numpy as jnp
import ml_collections
import numpy as np
import optax
from absl import flags
from absl import logging as absl_logging
from flax import linen, nnx, struct

import perfkit
from counting import counted

V, STEPS, FOLDER = float(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3])
IS_TWO = V == 2
X = jnp.ones(2)
cases = {}


def case(name, function, *args, traces_for=None):
    """`function(*args, X)` gives V. `traces_for` is what the reason must name, if it is traced in every process."""
    cases[name] = function, args, traces_for


def module(name, source):
    (FOLDER / f"{name}.py").write_text(source)


# Variables and containers.
def closure(scale):
    return lambda x: x * scale


def attributed(x):
    return x * attributed.scale


attributed.scale = V
TABLE, CYCLE, LARGE = {"rate": V, "steps": STEPS, "nested": {"rates": [V, STEPS]}}, [V], np.ones(5000, np.float32)
CYCLE.append(CYCLE)
LARGE[4000] = V
DEVICE_ARRAY, KEY, SIGNED = jnp.asarray(LARGE), jax.random.key(int(V)), 0.0 if IS_TWO else -0.0
NUMBER, OPTIONAL, ORDERED = (
    1 if IS_TWO else True,
    {} if IS_TWO else {"rate": V},
    dict.fromkeys(sorted([2, 5], reverse=not IS_TWO)),
)
DEFAULTING, QUEUE, MEMBERS = collections.defaultdict(lambda: V), collections.deque([V]), {"a", "b", str(V)}
BOUND_GET, DTYPE = {"rate": V}.get, jnp.int16 if IS_TWO else np.dtype("V5")
case("global", lambda x: x * V)
case("closure", closure(V))
case("default", lambda x, scale=V: x * scale)
case("keyword default", lambda x, *, scale=V: x * scale)
case("partial", functools.partial(jnp.multiply, V))
case("function attribute", attributed)
case("comprehension", lambda x: sum(x * V for _ in range(1)))
case("dict key", lambda x: x * TABLE["nested"]["rates"][0])
case("dict get", lambda x: x * TABLE.get("rate", 0))
case("absent key", lambda x: x * OPTIONAL.get("rate", 2))
case("dict order", lambda x: x * next(iter(ORDERED)))
case("defaultdict", lambda x: x * DEFAULTING["anything"])
case("deque", lambda x: x * QUEUE[0])
case("set", lambda x: x * (2 if "2.0" in MEMBERS else 5))
case("cycle", lambda x: x * next(iter(CYCLE)))
case("bound builtin", lambda x: x * BOUND_GET("rate"))
case("large array", lambda x: x * (LARGE * x[0])[4000])
case("device array", lambda x: x * (DEVICE_ARRAY * x[0])[4000])
case("key", lambda x: x * jax.random.key_data(KEY)[1])
case("negative zero", lambda x: x * (5 if np.signbit(SIGNED) else 2))
case("one or true", lambda x: x * (5 if NUMBER is True else 2))
case("dtype", lambda x: x * np.dtype(DTYPE).itemsize)
case("either branch", lambda x: x * (ARGS if x.ndim else None).rate)


# Configuration objects.
@dataclasses.dataclass(frozen=True)
class Config:
    rate: float
    steps: int = STEPS
    output: Path = FOLDER


@dataclasses.dataclass(frozen=True)
class Whole:
    rate: float
    steps: int


class Pair(NamedTuple):
    rate: float
    steps: int


class Slotted:
    __slots__ = ("rate", "steps")

    def __init__(self):
        self.rate, self.steps = V, STEPS


class AttributeDict(dict):
    __getattr__ = dict.__getitem__


class Proxy:
    def __init__(self):
        self._values = {"rate": V}

    def __getattr__(self, name):
        return self._values[name]


flags.DEFINE_float("rate", V, "")
flags.DEFINE_integer("steps", STEPS, "")
HOLDER, FLAGS = flags.DEFINE_float("held", V, ""), flags.FLAGS
FLAGS(["roads"])
ARGS, CONFIG, PAIR, SLOTTED = argparse.Namespace(rate=V, steps=STEPS), Config(V), Pair(V, STEPS), Slotted()
SIMPLE, WHOLE, WHOLE_ARGS = types.SimpleNamespace(rate=V, steps=STEPS), Whole(V, 0), argparse.Namespace(rate=V)
ATTRIBUTES, PROXY, NAME = AttributeDict(rate=V), Proxy(), "".join(["ra", "te"])
SOMETIMES, GET_RATE = argparse.Namespace(**OPTIONAL), operator.attrgetter(NAME)


def rate_of(config):
    return config.rate


def matched(x):
    match WHOLE:
        case Whole(value):
            return x * value


case("argparse", lambda x: x * ARGS.rate)
case("argparse passed on", lambda x: x * rate_of(ARGS))
case("dataclass", lambda x: x * CONFIG.rate)
case("dataclass passed on", lambda x: x * rate_of(CONFIG))
case("dataclass argument", lambda config, x: x * config.rate, CONFIG)
case("named tuple", lambda x: x * PAIR.rate)
case("slots", lambda x: x * rate_of(SLOTTED))
case("simple namespace", lambda x: x * SIMPLE.rate)
case("absl flag", lambda x: x * FLAGS.rate)
case("absl holder", lambda x: x * HOLDER.value)
case("dict subclass", lambda x: x * ATTRIBUTES.rate)
case("__getattr__", lambda x: x * PROXY.rate)
case("constant getattr", lambda x: x * getattr(ARGS, "rate", 0))
case("absent attribute", lambda x: x * getattr(SOMETIMES, "rate", 2))
case("computed getattr", lambda x: x * getattr(WHOLE, NAME))
case("attrgetter", lambda x: x * GET_RATE(WHOLE))
case("vars", lambda x: x * sum(vars(WHOLE_ARGS).values()))
case("__dict__", lambda x: x * sum(WHOLE_ARGS.__dict__.values()))
case("astuple", lambda x: x * dataclasses.astuple(WHOLE)[0])
case("replace", lambda x: x * dataclasses.replace(WHOLE, steps=1).rate)
case("deepcopy", lambda x: x * copy.deepcopy(WHOLE_ARGS).rate)
case("equality", lambda x: x * (2 if Whole(2.0, 0) == WHOLE else 5))
case("namespace equality", lambda x: x * (2 if argparse.Namespace(**{NAME: 2.0}) == WHOLE_ARGS else 5))
case("as a key", lambda x: x * {Whole(2.0, 0): 2}.get(WHOLE, 5))
case("repr", lambda x: x * (2 if "2.0" in repr(WHOLE_ARGS) else 5))
case("format field", lambda x: x * float("{0.rate}".format(ARGS)))  # noqa: UP030, UP032
case("match", matched)


TEMPLATE = "".join(["{0.", NAME, "}"])
case("template from data", lambda x: x * float(TEMPLATE.format(WHOLE)))


class Tagged(np.ndarray):
    pass


TAGGED = np.ones(2).view(Tagged)
TAGGED.rate = V
case("array subclass", lambda x: x * rate_of(TAGGED))


DASHED, CONFIG_DICT = argparse.Namespace(**{"a-rate": V}), ml_collections.ConfigDict({"m": {"rate": V}, "steps": STEPS})
SMALL_DICT, ACTIVATED = ml_collections.ConfigDict({"rate": V}), argparse.Namespace(act="relu", rate=V, steps=STEPS)
FORTRAN = np.array([[0, 2], [5, 0]], order="C" if IS_TWO else "F")
case("dashed name", lambda x: x * getattr(DASHED, "a-rate", []))
case("ConfigDict", lambda x: x * CONFIG_DICT.m["rate"])
case("ConfigDict passed on", lambda x: x * rate_of(SMALL_DICT))
case("flags passed on", lambda x: x * rate_of(FLAGS))
case("flags by key", lambda x: x * FLAGS[NAME].value, traces_for="absl's flags")
case("getattr on a library", lambda x: getattr(jax.nn, ACTIVATED.act)(x) * {"steps": rate_of(ACTIVATED)}["steps"])
case("memory order", lambda x: x * FORTRAN.ravel("K")[1])


# Classes.
class Base:
    shared = V

    def apply(self, x):
        return x * self.shared

    @property
    def value(self):
        return V

    @functools.cached_property
    def cached(self):
        return V

    @classmethod
    def make(cls):
        return cls.shared


class Child(Base):
    def __init__(self):
        self.lock, self.started = threading.Lock(), time.time()

    def apply(self, x):
        return super().apply(x)

    def save(self):
        return open(FOLDER / "never", "w")


class Overriding(Base):
    shared = 2.0
    if not IS_TWO:

        def apply(self, x):
            return x * 5


class Meta(type):
    def __len__(cls):
        return int(V)


class Sized(metaclass=Meta):
    pass


class Box:
    def __init__(self, content):
        self.content = content


Level = enum.Enum("Level", {"ONLY": V})
CHILD, OVERRIDING = Child(), Overriding()
jax.tree_util.register_pytree_node(Box, lambda box: ((box.content,), None), lambda _, leaves: Box(leaves[0] * V))
case("class attribute", lambda x: x * Child.shared)
case("inherited method", CHILD.apply)
case("property", lambda x: x * CHILD.value)
case("cached property", lambda x: x * CHILD.cached)
case("class method", lambda x: x * Child.make())
case("new override", lambda x: OVERRIDING.apply(x))
case("metaclass", lambda x: x * len(Sized))
case("enum", lambda x: x * next(iter(Level)).value)
case("pytree registration", lambda x: jax.tree.map(jnp.asarray, Box(x)).content)


class Kind(abc.ABC):  # noqa: B024
    pass


Kind.register(int if IS_TWO else str)
case("registered subclass", lambda x: x * (2 if isinstance(1, Kind) else 5))


# Code that is memoized, or that a library calls.
@jax.jit
def inner_jit(x):
    return x * V


@jax.custom_vjp
def custom_backward(x):
    return x


@jax.custom_jvp
def custom_forward(x):
    return x


@functools.singledispatch
def dispatched(value):
    return 0


@contextlib.contextmanager
def provided():
    yield V


def in_context(x):
    with provided() as value:
        return x * value


def scan_body(x, _):
    return x * V, None


def mutates(x):
    STACK.append(STACK.pop() + 1)
    return x * (STACK[0] - 1)


custom_backward.defvjp(lambda x: (x, None), lambda _, g: (g * V,))
custom_forward.defjvp(lambda primals, tangents: (primals[0], tangents[0] * V))
dispatched.register(str, lambda _: V)
STACK, EARLIER = [V], [V]
remembered, inner_step, inner_ejit = (
    functools.cache(lambda: EARLIER[0]),
    perfkit.compile(closure(V)),
    perfkit.ejit(closure(V)),
)
inner_filter, inner_nnx, inner_remat = eqx.filter_jit(closure(V)), nnx.jit(closure(V)), jax.checkpoint(closure(V))
CHOSEN = jax.nn.relu if IS_TWO else jnp.negative
inner_jit(X), remembered(), jax.lax.scan(scan_body, X, None, 1), inner_filter(X)
EARLIER[0] = 0  # Only the memo knows V now.
inner_jit.rate, bounded = V, functools.lru_cache(4)(closure(V))
bounded(1)
case("attribute of a jit", lambda x: x * rate_of(inner_jit))
case("bounded lru_cache", lambda x: x * bounded(1))
case("inner jit", lambda x: inner_jit(x))
case("inner filter_jit", lambda x: inner_filter(x))
case("inner nnx.jit", lambda x: inner_nnx(x))
case("inner checkpoint", lambda x: inner_remat(x))
case("inner compile", lambda x: inner_step(x))
case("inner ejit", lambda x: inner_ejit(x))
case("scan body", lambda x: jax.lax.scan(scan_body, x, None, 1)[0])
case("functools.cache", lambda x: x * remembered())
case("backward rule", jax.grad(lambda x: custom_backward(x).sum()))
case("forward rule", jax.grad(lambda x: custom_forward(x).sum()))
case("singledispatch", lambda x: x * dispatched("text"))
case("context manager", in_context)
case("library function", lambda x: 3.5 - 1.5 * CHOSEN(x))
case("mutated while traced", mutates)

# Modules.
sys.path.insert(0, str(FOLDER))
module("road_settings", f"RATE = {V}\nSTEPS = {STEPS}\ndef scale(x):\n    return x * {V}\n")
module("road_late", f"RATE = {V}\n")
settings = importlib.import_module("road_settings")


def imports_inside(x):
    from road_settings import RATE

    return x * RATE


def imports_late(x):
    import road_late

    return x * road_late.RATE


def imports_libraries(x):
    import math

    import jax.numpy as inner_jnp

    return inner_jnp.abs(x) * math.fabs(V)


case("module attribute", lambda x: x * settings.RATE)
case("module function", lambda x: settings.scale(x))
case("module passed on", lambda x: x * (lambda given: given.RATE)(settings))
case("import inside", imports_inside)
case("library import inside", imports_libraries)
case("first import", imports_late, traces_for="road_late")


# Values that the trace itself puts in place. At first the one that it replaces is equal.
CURRENT, TRAINING, CONFIGS = Whole(2.0, 0), Whole(V, 0), [Whole(2.0, 0)]
STATE, REGISTRY = argparse.Namespace(current=Whole(2.0, 0)), {"current": Whole(2.0, 0)}
TARGET = argparse.Namespace(rate=2.0)
ALIAS = argparse.Namespace(rate=2.0) if IS_TWO else TARGET
module(
    "road_swapped",
    "import argparse\nCURRENT = argparse.Namespace(rate=2.0)\n"
    "def swap(new):\n    global CURRENT\n    old, CURRENT = CURRENT, new\n    return old\n",
)
swapped = importlib.import_module("road_swapped")


class Defaults:
    current = Whole(2.0, 0)


class InheritedDefaults(Defaults):
    pass


def swap_global(new):
    global CURRENT
    old, CURRENT = CURRENT, new
    return old


def swap_attribute(owner):
    def swap(new):
        old, owner.current = owner.current, new
        return old

    return swap


def swap_item(new):
    old, REGISTRY["current"] = REGISTRY["current"], new
    return old


def with_cell():
    current = Whole(2.0, 0)

    def swap(new):
        nonlocal current
        old, current = current, new
        return old

    return swap, lambda: current.rate


def swapping(swap, read):
    def step(x):
        before = read()
        old = swap(TRAINING)
        try:
            return x * read() * before / 2
        finally:
            swap(old)

    return step


@contextlib.contextmanager
def pushed(config):
    CONFIGS.append(config)
    yield
    CONFIGS.pop()


def on_a_stack(x):
    with pushed(TRAINING):
        return (lambda: x * CONFIGS[-1].rate)()


def target_rate():
    return TARGET.rate


def writes_to_an_alias(x):
    before = target_rate()
    (lambda: setattr(ALIAS, "rate", 5.0))()
    return x * target_rate() * before / 2


case("swapped global", swapping(swap_global, lambda: CURRENT.rate))
case("swapped in a module", swapping(swapped.swap, lambda: swapped.CURRENT.rate))
case("swapped cell", swapping(*with_cell()))
case("swapped attribute", swapping(swap_attribute(STATE), lambda: STATE.current.rate))
case("swapped class attribute", swapping(swap_attribute(Defaults), lambda: InheritedDefaults.current.rate))
case("swapped item", swapping(swap_item, lambda: REGISTRY["current"].rate))
case("stack of configs", on_a_stack)
case("write to an alias", writes_to_an_alias)


# Order, namesakes and structural checks.
class Named:
    rate = 1.0


FIRST_NAMED, IN_ORDER = Named(), dict(sorted({"a": 2.0, "b": 5.0}.items(), reverse=not IS_TWO))


class Named:
    rate = V


def namesake():
    return 1.0


FIRST_NAMESAKE = namesake


def namesake(rate=V):
    return rate


@runtime_checkable
class HasGain(Protocol):
    gain: float


class Hooked(abc.ABC):  # noqa: B024
    @classmethod
    def __subclasshook__(cls, other):
        return IS_TWO


class Bag:
    pass


class Ordered(nnx.Module):
    def __init__(self):
        for name, value in IN_ORDER.items():
            setattr(self, name, value)


ORDERED_ARGS, ORDERED_CLASS = argparse.Namespace(**IN_ORDER), type("OrderedClass", (), IN_ORDER)
ORDERED_FIELDS = dataclasses.make_dataclass("Fields", list(IN_ORDER))(**IN_ORDER)
GAINED, BAG, ORDERED_MODEL = argparse.Namespace(**{"gain" if IS_TWO else "loss": 1}), Bag(), Ordered()
GAINED_CLASS = type("Gained", (), vars(GAINED))()
(collections.abc.Sequence if IS_TWO else collections.abc.Set).register(Bag)
isinstance(BAG, Hooked)
case("order of attributes", lambda x: x * next(iter(vars(ORDERED_ARGS).values())))
case("order in a class", lambda x: x * next(v for v in vars(ORDERED_CLASS).values() if type(v) is float))
case("order of fields", lambda x: x * dataclasses.astuple(ORDERED_FIELDS)[0])
case("order in a model", lambda x: x * next(v for v in vars(ORDERED_MODEL).values() if type(v) is float))
case("redefined class", lambda x: (lambda y: y * Named.rate)(x * rate_of(FIRST_NAMED)))
case("redefined function", lambda x: x * FIRST_NAMESAKE() * namesake())
case("protocol", lambda x: x * (2 if isinstance(GAINED, HasGain) else 5))
case("protocol met by a class", lambda x: x * (2 if isinstance(GAINED_CLASS, HasGain) else 5))
case("subclass hook", lambda x: x * (2 if isinstance(BAG, Hooked) else 5))
case("registered with Python's", lambda x: x * (2 if isinstance(BAG, collections.abc.Sequence) else 5))


# Models, and ordinary things to do with them.
class Transformer(nnx.Module):
    def __init__(self, config):
        self.config, self.started = config, np.random.default_rng().random() > 2
        self.attention = nnx.MultiHeadAttention(1, 2, decode=False, dropout_rate=0.1, rngs=nnx.Rngs(0))
        self.layers = nnx.vmap(lambda key: nnx.Linear(2, 2, rngs=nnx.Rngs(key)))(jax.random.split(jax.random.key(0)))

    def __call__(self, x):
        y = self.attention(einops.rearrange(x, "width -> 1 1 width"), deterministic=False)
        y = nnx.scan(nnx.remat(lambda y, layer: getattr(jax.nn, "gelu")(layer(y))), out_axes=nnx.Carry)(y, self.layers)  # noqa: B009
        return x * self.config.rate + 0 * einops.reduce(y, "a b width -> width", "sum")


class Weights(nnx.Module):
    def __init__(self):
        self.weight = nnx.Param(jnp.zeros(2), gain=V)


class Layers(eqx.Module):
    attention: eqx.nn.MultiheadAttention
    stack: eqx.nn.Sequential
    scale: object = eqx.field(static=True)

    def __call__(self, x):
        return self.scale(x) + 0 * self.stack(self.attention(*[x[None]] * 3)[0])


class LinenScale(linen.Module):
    rate: float

    @linen.compact
    def __call__(self, x):
        return x * self.rate + 0 * linen.Dense(2)(x)


class LinenLayer(linen.Module):
    rates: list = dataclasses.field(default_factory=functools.partial(tuple, [V]))

    @linen.compact
    def __call__(self, x, _):
        return x * self.rates[0] + 0 * linen.Dense(2)(x), None


class LinenTower(linen.Module):
    @linen.compact
    def __call__(self, x):
        layers = linen.scan(linen.remat(LinenLayer), variable_axes={"params": 0}, split_rngs={"params": True}, length=1)
        return layers()(x, None)[0]


@dataclasses.dataclass(frozen=True)
class Rates:
    rates: list = dataclasses.field(default_factory=functools.partial(list, [V]))


def with_a_local_dataclass(x):
    @dataclasses.dataclass(frozen=True)
    class Child(Rates):
        offset: float = 0.0

    child = Child()
    return x * child.rates[0] + child.offset


class Epsilon:
    epsilon = V


def with_a_default_of_a_plain_base(x):
    @struct.dataclass
    class Settings(Epsilon):
        epsilon: float

    return x * jax.tree.leaves(Settings())[0]


class RateOfAClass(type):
    rate = V


class WithAMetaclass(metaclass=RateOfAClass):
    pass


def with_a_default_of_a_metaclass(x):
    @struct.dataclass
    class Settings(WithAMetaclass):
        rate: float

    return x * jax.tree.leaves(Settings())[0]


class Undecorated:
    rate: float = V


@dataclasses.dataclass
class Heads:
    tasks: set = dataclasses.field(default_factory=set)


def with_a_set_field(x):
    heads = Heads()
    heads.tasks.update("ab")
    for _ in heads.tasks:
        x = x * V**0.5
    return x


@dataclasses.dataclass(frozen=True)
class LayerConfig:
    activation: object = linen.gelu
    rate: float = V


class ConfiguredLayer(linen.Module):
    config: LayerConfig = LayerConfig()

    def __call__(self, x):
        return x * self.config.rate


def descend(model, optimizer, x):
    optimizer.update(model, nnx.grad(lambda model: -(model.weight[...] * x).sum())(model))
    return model.weight[...]


def chatty(x):
    logging.getLogger("roads").warning("tracing %s", x.shape)
    LOG.warning("again")
    warnings.warn("tracing", stacklevel=1)
    print(f"tracing {x.shape}", file=sys.stderr)
    return x * V


class Handler(logging.StreamHandler):
    def emit(self, record):
        self.stream.write(f"{time.time()} {record.getMessage()}")


LOG, LINEN, learner = logging.getLogger("roads"), LinenScale(V), Weights()
LOG.addHandler(Handler(io.StringIO()))
SCHEDULED = optax.chain(optax.clip(10.0), optax.inject_hyperparams(optax.sgd)(optax.cosine_decay_schedule(V, 10)))
STACKED = eqx.nn.Sequential([eqx.nn.LayerNorm(2), eqx.nn.Lambda(jax.nn.silu), eqx.nn.Dropout(inference=True)])
TEACHER = Weights()
case("transformer with a config", Transformer.__call__, Transformer(ARGS))
case("variable metadata", lambda model, x: x * model.weight.gain, Weights())
case("captured model", lambda x: x * TEACHER.weight.gain + TEACHER.weight[...])
case("schedule", descend, learner, nnx.Optimizer(learner, SCHEDULED, wrt=nnx.Param))
case("equinox", Layers.__call__, Layers(eqx.nn.MultiheadAttention(1, 2, key=KEY), STACKED, closure(V)))
case("linen", lambda params, x: LINEN.apply(params, x), LINEN.init(KEY, X))
SHARED, JITTED = linen.Dense(2), linen.jit(LinenScale)(V)
TIED, TWINS = (
    linen.Sequential([SHARED, SHARED if IS_TWO else linen.Dense(2)]),
    nnx.List([(ONE := nnx.Param(jnp.ones(1))), ONE if IS_TWO else nnx.Param(jnp.ones(1))]),
)
case("tied linen layers", lambda x: x * (3 * len(TIED.init(jax.random.key(0), x)["params"]) - 1))
case("tied nnx variables", lambda x: x * (3 * len(jax.tree.leaves(nnx.state(TWINS))) - 1))
case("linen.jit", lambda params, x: JITTED.apply(params, x), JITTED.init(KEY, X))
case("linen.remat", lambda x: linen.remat(LinenScale)(V).init_with_output(KEY, x)[0])
case("linen.scan of a default", lambda x: LinenTower().init_with_output(KEY, x)[0])
case("inherited default factory", with_a_local_dataclass)
case("default of a plain base", with_a_default_of_a_plain_base)
case("default of a metaclass", with_a_default_of_a_metaclass)
case("class made a dataclass", lambda x: x * dataclasses.dataclass(Undecorated)().rate, traces_for="Undecorated")
case("field that is a new set", with_a_set_field, traces_for="order of a set")
case("default that shows an address", lambda x: linen.remat(ConfiguredLayer)().init_with_output(KEY, x)[0])
case("logging", chatty)
case("seeded numpy", lambda x: x * V + 0 * np.random.default_rng(0).random())

# Data in the standard library.
case("argv", lambda x: x * float(sys.argv[1]))

# What cannot be checked again.
os.environ["ROAD_RATE"] = str(V)
(FILE := FOLDER / "rate.txt").write_text(str(V))
np.save(FOLDER / "rate.npy", V)
(FOLDER / "marker").touch() if IS_TWO else (FOLDER / "marker").unlink()
MARKER, NPY, LOCAL, VARIABLE = (
    FOLDER / "marker",
    str(FOLDER / "rate.npy"),
    threading.local(),
    contextvars.ContextVar("v"),
)
LOCAL.rate, ITERATOR, GENERATOR = V, iter([V]), np.random.default_rng(0)
VARIABLE.set(V)
DEFAULTING_LOCAL = type("Local", (threading.local,), {"rate": 2.0})()
DEFAULTING_LOCAL.rate = V
LOG.setLevel(logging.DEBUG if IS_TWO else logging.WARNING)
case("environ", lambda x: x * float(os.environ["ROAD_RATE"]), traces_for="ROAD_RATE")
case("getenv", lambda x: x * float(os.getenv("ROAD_RATE")), traces_for="ROAD_RATE")
case("open", lambda x: x * float(contextlib.ExitStack().enter_context(open(FILE)).read()), traces_for="open")  # noqa: SIM115
case("path", lambda x: x * float(FILE.read_text()), traces_for="rate.txt")
case("file exists", lambda x: x * (2 if MARKER.exists() else 5), traces_for="marker")
case("numpy file", lambda x: x * np.load(NPY), traces_for="np.load")
case("clock", lambda x: x * V * (time.time() > 0), traces_for="time.time")
case("random", lambda x: x * V * (random.random() < 2), traces_for="random.random")
case("numpy random", lambda x: x * V * (np.random.rand() < 2), traces_for="np.random")
case("generator", lambda x: x * V * (GENERATOR.random() < 2), traces_for="GENERATOR")
case("iterator", lambda x: x * next(ITERATOR), traces_for="ITERATOR")
case("thread local", lambda x: x * LOCAL.rate, traces_for="LOCAL")
case("thread local with a default", lambda x: x * DEFAULTING_LOCAL.rate, traces_for="DEFAULTING_LOCAL")
case("order of a set", lambda x: x * V * len(list(MEMBERS)) / 3, traces_for="order of a set")
case("context variable", lambda x: x * VARIABLE.get(), traces_for="VARIABLE")
case("globals", lambda x: x * globals()["V"], traces_for="globals")
case("eval", lambda x: x * eval("V"), traces_for="eval")
case("sys.modules", lambda x: x * sys.modules["road_settings"].RATE)
case("frame", lambda x: x * inspect.currentframe().f_globals["V"], traces_for="inspect")
case("function globals", lambda x: x * closure.__globals__["V"], traces_for="__globals__")
case("log level", lambda x: x * (2 if LOG.isEnabledFor(logging.DEBUG) else 5), traces_for="isEnabledFor")
case("log level attribute", lambda x: x * (2 if LOG.level == logging.DEBUG else 5))

case("logger passed on", lambda x: x * (2 if (lambda log: log.level)(LOG) == logging.DEBUG else 5))
case("fetched logger", lambda x: x * (2 if logging.getLogger("roads").level == 10 else 5), traces_for="level")
jax.config.update("jax_compiler_detailed_logging_min_ops", int(V))
case("a setting outside the target", lambda x: x * jax.config.read("jax_compiler_detailed_logging_min_ops"))

ADAPTER = logging.LoggerAdapter(LOG, {"rate": V})
absl_logging.set_verbosity(absl_logging.INFO if IS_TWO else absl_logging.ERROR)
case("logger adapter", lambda x: x * (lambda log: log.extra["rate"])(ADAPTER))
case("absl level", lambda x: x * (2 if absl_logging.level_info() else 5), traces_for="level_info")
case("absl logging", lambda x: (absl_logging.info("now"), x * V)[1])

report = {}
for name, (function, args, traces_for) in cases.items():
    step = perfkit.compile(function)
    with counted() as counts:
        value = float(np.asarray(step(*args, X))[0])
    status = step.status()
    report[name] = {"value": value, "traced": status.traced, "reason": status.reason, "for": traces_for, **counts}
print(json.dumps({"cases": report}))
