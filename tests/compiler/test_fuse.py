"""`fuse` keeps a step's results in less memory, and says what it left alone."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import stand_in_gpu
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import perfkit
from perfkit.cache import _records
from perfkit.compiler.fuse import _pass

RANDOM = np.random.default_rng(0)
LABELS = RANDOM.integers(96, size=(8, 32), dtype=np.int32)
HEAD = RANDOM.normal(size=(8, 32, 4)).astype(np.float32), RANDOM.normal(size=(4, 96)).astype(np.float32)
HEADS = tuple(RANDOM.normal(size=(3, 4, 64, 2, 8)).astype(np.float32))


@pytest.fixture(autouse=True)
def small_values_count(monkeypatch):
    monkeypatch.setattr(_pass, "MIN_BYTES", 0)


def cross_entropy(logits, labels=LABELS):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def head_loss(head, labels=LABELS):
    return cross_entropy(head[0] @ head[1], labels)


def attention_loss(heads):
    return jnp.sin(jax.nn.dot_product_attention(*heads, is_causal=True)).sum()


def assert_close(got, expected, tolerance=1e-4):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = np.asarray(a, float), np.asarray(b, float)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max())


def compared(step, *args, **options):
    """The status of the fused step, once it has given jit's results."""
    fused = perfkit.compile(step, fuse=True, **options)
    assert_close(fused(*args), jax.jit(step)(*args))
    return fused.status()


def applied(status):
    return [rewrite.kind for rewrite in status.rewrites if rewrite.applied]


def matmuls(step, *args):
    return perfkit.compile(step, fuse=True).lower(*args).as_text().count("stablehlo.dot_general")


def test_a_loss_takes_less_memory_and_its_line_is_named():
    step = jax.value_and_grad(head_loss)
    status = compared(step, HEAD)
    line = head_loss.__code__.co_firstlineno + 1
    assert status.rewrites == (perfkit.Rewrite("cross_entropy", f"{__file__}:{line}", True, form="loop"),)
    assert status.memory_bytes < 0.5 * perfkit.compile(step).precompile(HEAD).memory_bytes


def test_a_summed_loss_computes_its_logits_once_and_any_other_twice():
    def with_penalty(head):
        logits = head[0] @ head[1]
        return cross_entropy(logits) + 0.1 * jnp.square(logits).mean(), (logits.argmax(-1) == LABELS).mean()

    def of_two_sums(head):
        logits = head[0] @ head[1]
        return cross_entropy(logits) * jnp.square(logits).mean()

    assert matmuls(jax.value_and_grad(with_penalty, has_aux=True), HEAD) == 3
    assert matmuls(jax.value_and_grad(of_two_sums), HEAD) == 4


@pytest.mark.parametrize(
    ("allows", "tiles"), [(lambda t, s: t >= s, 3), (lambda t, s: t // 32 >= s // 32, 4), (None, 4)]
)
def test_proven_attention_goes_to_the_kernel_which_skips_what_the_mask_rules_out(allows, tiles):
    def attend(q, k, v):
        scores = jnp.einsum("bthd,bshd->bhts", q, k)
        if allows is not None:
            scores = jnp.where(allows(jnp.arange(64)[:, None], jnp.arange(64)), scores, -jnp.inf)
        return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores), v)

    fused = perfkit.compile(attend, fuse=True)
    assert_close(fused(*HEADS), attend(*HEADS))
    assert fused.status().hyperparams == {"fused_attention": {"implementation": "blockwise", "block_size": 32}}
    assert f"tensor<{tiles}x2xi32>" in fused.lower(*HEADS).as_text()


@pytest.mark.parametrize("generator", ["threefry2x32", "rbg"])
def test_dropout_drops_the_same_elements_and_the_default_generator_makes_them_in_parts(generator):
    def one_sequence(hidden, key):
        logits = hidden @ HEAD[1]
        return jax.nn.logsumexp(logits * jax.random.bernoulli(key, 0.5, logits.shape), -1).sum()

    step = jax.value_and_grad(lambda hidden, keys: jax.vmap(one_sequence)(hidden, keys).sum())
    args = HEAD[0][:2], jax.random.split(jax.random.key(0, impl=generator))
    assert applied(compared(step, *args))
    is_whole = "tensor<2x32x96xi1>" in perfkit.compile(step, fuse=True).lower(*args).as_text()
    assert is_whole == (generator == "rbg")


def test_stock_attention_reaches_cudnn_on_a_gpu():
    heads = [jnp.asarray(array, jnp.bfloat16) for array in HEADS]
    with stand_in_gpu.pretending("gpu"):
        status = perfkit.compile(jax.grad(attention_loss), fuse=True).precompile(heads)
    assert status.hyperparams == {"fused_attention": {"implementation": "cudnn"}}


@jax.custom_vjp
def clipping(x):
    return x


clipping.defvjp(lambda x: (x, None), lambda _, cotangent: (jnp.clip(cotangent, -1e-4, 1e-4),))


def printed(logits):
    jax.debug.callback(lambda _: None, logits)
    return logits


@pytest.mark.filterwarnings("ignore::perfkit.CacheWarning")
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (clipping, "custom_vjp at .* has a backward rule for whole arrays"),
        (printed, "debug_callback at .* has an effect"),
        (lambda logits: jnp.fft.fft(logits).real, "there is no rule for .*fft"),
        (lambda logits: logits - logits.mean(), "needs a reduction over all rows"),
    ],
)
def test_what_cannot_be_chunked_stays_with_a_reason(change, reason):
    (rewrite,) = compared(jax.grad(lambda head: cross_entropy(change(head[0] @ head[1]))), HEAD).rewrites
    assert not rewrite.applied and re.search(reason, rewrite.reason)


def test_logits_that_are_returned_or_small_stay(monkeypatch):
    def loss_and_logits(head):
        logits = head[0] @ head[1]
        return cross_entropy(logits), logits

    (rewrite,) = compared(jax.grad(loss_and_logits, has_aux=True), HEAD).rewrites
    assert "is returned" in rewrite.reason
    monkeypatch.setattr(_pass, "MIN_BYTES", 2**21)
    (rewrite,) = compared(head_loss, HEAD).rewrites
    assert "too little to gain" in rewrite.reason


def test_a_step_that_only_works_as_written_runs_so_and_warns():
    def step(head):
        kept = []

        def loss_of(head):
            kept.append(jnp.cos(jnp.arange(3.0)))  # It has no tangent, so under jit it may leave the function.
            return head_loss(head)

        return jax.grad(loss_of)(head), 2 * kept[0]

    with pytest.warns(perfkit.PerfkitWarning, match="runs as it was written"):
        status = compared(step, HEAD)
    assert not applied(status) and "keeps an array in a list" in status.rewrites[0].reason
    with pytest.raises(perfkit.MemoryBudgetError):  # A search tries it without a warning.
        perfkit.compile(step, memory_budget=1000).precompile(HEAD)


def test_an_error_in_the_step_is_the_one_without_fuse():
    with pytest.raises(TypeError, match="contracting dimensions"):
        perfkit.compile(jax.grad(lambda head: (head[1] @ head[0]).sum()), fuse=True)(HEAD)


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "args"), [(head_loss, HEAD), (attention_loss, HEADS)])
def test_other_derivatives_and_transformations_keep_their_results(loss, args):
    def norm_of_gradient(args):
        return optax.tree.norm(jax.grad(loss)(args))

    def step(args):
        stacked = jax.tree.map(lambda array: jnp.stack([array, -array]), args)
        _, linear = jax.linearize(loss, args)
        product = jax.jvp(jax.grad(loss), (args,), (args,))
        return jax.grad(norm_of_gradient)(args), product, linear(args), jax.vmap(jax.grad(loss))(stacked)

    assert len(applied(compared(step, args))) == 4
    fused = perfkit.compile(loss, fuse=True)
    assert_close(jax.jvp(fused, (args,), (args,)), jax.jvp(loss, (args,), (args,)))
    assert "while" in jax.jit(jax.grad(fused)).lower(args).as_text()


def test_frozen_attention_under_a_gradient_can_still_be_differentiated_forward():
    gradient = jax.jit(jax.grad(lambda scale, heads: jnp.square(scale * attention_loss(heads))))

    def step(heads):
        return gradient(2.0, heads), jax.jvp(lambda heads: gradient(2.0, heads), (heads,), (heads,))

    assert compared(step, HEADS).rewrites[0].form == "kernel"


def test_two_sets_of_logits_that_meet_row_by_row_are_both_fused():
    def loss_of(head):
        first, second = (jax.nn.logsumexp(sign * head[0] @ head[1], -1) for sign in (1, -1))
        return (first * second).mean()

    assert [rewrite.form for rewrite in compared(jax.grad(loss_of), HEAD).rewrites] == ["loop", "recomputing loop"]


def test_complex_values_keep_their_gradient():
    def loss_of(head):
        logits = head[0] @ head[1]
        return cross_entropy(logits) + 100 * jnp.square(abs(jnp.exp(1j * logits).mean((0, 1)))).mean()

    assert applied(compared(jax.grad(loss_of), HEAD))


def test_a_float16_gradient_is_made_only_once_its_scale_is_known():
    def loss_of(head):
        return cross_entropy(jnp.matmul(*head, preferred_element_type=jnp.float32)) * 2.0**-20

    def step(head):
        return jax.vjp(loss_of, [array.astype(jnp.float16) for array in head])[1](jnp.float32(2.0**30))

    fused = perfkit.compile(step, fuse=True)
    assert_close(fused(HEAD), step(HEAD), tolerance=5e-3)
    assert applied(fused.status())


def test_no_tracer_outlives_the_trace():
    with jax.checking_leaks():
        assert applied(perfkit.compile(jax.grad(head_loss), fuse=True).precompile(HEAD))


def test_an_auxiliary_value_can_be_differentiated_later():
    def loss_and_spread(head):
        logits = head[0] @ head[1]
        return cross_entropy(logits), logits.var(-1).mean()

    def spread(weight):
        return jax.grad(lambda hidden: loss_and_spread((hidden, weight)), has_aux=True)(HEAD[0])[1]

    assert applied(compared(jax.grad(spread), HEAD[1]))


def test_no_rewritten_trace_reaches_other_callers_of_an_inner_jit():
    inner = jax.jit(jax.grad(head_loss))
    assert applied(perfkit.compile(lambda head: inner(head), fuse=True).precompile(HEAD))
    assert "while" not in inner.lower(HEAD).as_text()
    assert not perfkit.compile(lambda head: inner(head)).precompile(HEAD).rewrites


@pytest.mark.slow
def test_microbatches_are_fused_too():
    def loss_of(weight, hidden, labels):
        return head_loss((hidden, weight), labels)

    args = HEAD[1], HEAD[0], LABELS
    fused = perfkit.compile(perfkit.value_and_grad(loss_of, microbatches=2, batch_argnums=(1, 2)), fuse=True)
    assert_close(fused(*args), jax.value_and_grad(loss_of)(*args))
    assert applied(fused.status()) == ["cross_entropy"]


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("flattens", [False, True])
def test_on_a_mesh_no_rows_move(axis_type, flattens):
    def loss_of(weight, hidden, labels):
        heads = hidden[:, :, None]
        hidden = jax.nn.dot_product_attention(heads, heads, heads, is_causal=True)[:, :, 0]
        if flattens:
            return head_loss((hidden.reshape(-1, 4), weight), labels.ravel())
        return head_loss((hidden, weight), labels)

    mesh = jax.make_mesh((4,), ("data",), (axis_type,))
    args = jax.device_put(
        (HEAD[1], HEAD[0], LABELS), tuple(NamedSharding(mesh, s) for s in (P(), P("data"), P("data")))
    )
    step = jax.value_and_grad(loss_of, (0, 1))
    fused = perfkit.compile(step, fuse=True, mesh=mesh)
    assert_close(fused(*args), step(HEAD[1], HEAD[0], LABELS))
    assert applied(fused.status()) == ["attention", "cross_entropy"]
    assert not re.search("all-gather|all-to-all|collective-permute", fused.lower(*args).compile().as_text())


@pytest.mark.slow
def test_within_shard_map_on_either_side_of_the_gradient():
    def mean_loss(weight, hidden, labels):
        hidden = jax.nn.dot_product_attention(*[hidden[:, :, None]] * 3, is_causal=True)[:, :, 0]
        return jax.lax.pmean(head_loss((hidden, weight), labels), "data")

    def mapped(function):
        mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
        return jax.shard_map(function, mesh=mesh, in_specs=(P(), P("data"), P("data")), out_specs=P())

    for step in jax.grad(mapped(mean_loss)), mapped(jax.grad(mean_loss)):
        assert [rewrite.form for rewrite in compared(step, HEAD[1], HEAD[0], LABELS).rewrites] == ["kernel", "loop"]


def test_a_budget_fuses_only_when_it_must_and_may():
    step = jax.value_and_grad(head_loss)
    whole = perfkit.compile(step).precompile(HEAD).memory_bytes
    assert not perfkit.compile(step, memory_budget=whole).precompile(HEAD).rewrites
    assert applied(perfkit.compile(step, memory_budget=whole // 2).precompile(HEAD)) == ["cross_entropy"]
    with pytest.raises(perfkit.MemoryBudgetError):
        perfkit.compile(step, memory_budget=whole // 2, fuse=False).precompile(HEAD)


@pytest.mark.slow
def test_tune_tries_fuse_and_the_chunk_sizes():
    step = jax.value_and_grad(head_loss)
    tuned = perfkit.compile(step, tune=True)
    assert_close(tuned(HEAD), step(HEAD))
    trials = [name for record in _records.known().values() for name in record.get("trials", ())]
    assert {"fuse: as written", "fuse: fused", "chunk_size=1", "chunk_size=4"} <= set(trials)


@pytest.mark.slow
def test_a_stored_executable_keeps_its_rewrites_and_passes_its_audit():
    def step(model, x):
        return nnx.grad(lambda model: cross_entropy(model(x)))(model)

    args = nnx.Linear(4, 96, rngs=nnx.Rngs(0)), HEAD[0]
    budget = perfkit.compile(step).precompile(*args).memory_bytes // 2
    first = perfkit.compile(step, memory_budget=budget).precompile(*args)
    again = perfkit.compile(step, memory_budget=budget)
    assert not again.precompile(*args).traced
    again.audit()
    assert again.status().audited and again.status().rewrites == first.rewrites != ()


def test_fuse_must_be_a_bool_or_none():
    with pytest.raises(ValueError, match=r"fuse='yes' is not valid\. Use True or False or None"):
        perfkit.compile(head_loss, fuse="yes")
