"""What `perfkit._compat.jaxprs` reads from equations."""

import jax
import jax.numpy as jnp
from jax.experimental import io_callback

from perfkit._compat import jaxprs, locations, rules, tracing


def last_equation(function, size=3):
    return jax.make_jaxpr(function)(jnp.ones(size)).jaxpr.eqns[-1]


def test_an_equation_and_a_jaxpr_can_be_run():
    assert jaxprs.bind(last_equation(jax.nn.relu), [jnp.array([-1.0, 0, 2])])[0].tolist() == [0, 0, 2]
    constant = jnp.arange(2000.0)
    traced = jax.make_jaxpr(lambda x: x + constant)(1.0)
    assert jaxprs.evaluate(traced, [*traced.consts, 2.0])[0][5] == 7


def test_a_scans_operands_are_counted():
    eqn = last_equation(lambda x: jax.lax.scan(lambda pair, row: ((pair[1] + x, pair[0] + row), None), (x, x), x))
    assert jaxprs.scan_counts(eqn) == (1, 2)


def test_callbacks_and_their_effects_are_told_apart():
    def traits(function):
        eqn = last_equation(jax.jit(function))
        return rules.has_callback(eqn), jaxprs.has_effects(eqn), jaxprs.is_repeatable(eqn)

    assert traits(jnp.sin) == (False, False, True)
    assert traits(lambda x: jax.debug.print("{}", x)) == (True, True, True)
    assert traits(lambda x: io_callback(print, None, x)) == (True, True, False)


def test_a_call_site_is_the_same_for_every_shape():
    def twice(x):
        return jnp.sin(jnp.sin(x))

    sites = [list(map(locations.call_site, jax.make_jaxpr(twice)(jnp.ones(size)).jaxpr.eqns)) for size in (2, 3)]
    assert sites[0] == sites[1] and sites[0][0] != sites[0][1]
    assert "test_jaxprs.py" in locations.location(last_equation(twice))


def test_jaxs_own_rules_are_told_from_the_users():
    own = jax.custom_jvp(lambda x: x + 1)
    own.defjvps(lambda tangent, *_: tangent)
    assert not rules.is_jax_rule(last_equation(own))
    assert rules.is_jax_rule(last_equation(jax.nn.relu))


def test_an_empty_jvp_counts_as_differentiating():
    seen = []
    jax.jvp(lambda: seen.append(tracing.is_differentiating()), (), ())
    assert seen == [True]


def test_a_users_rule_on_one_of_jaxs_functions_is_not_jaxs():
    def with_rule(function):
        wrapped = jax.custom_jvp(function)
        wrapped.defjvp(lambda primals, tangents: (function(*primals), tangents[0]))
        return wrapped

    def with_rules(function):
        wrapped = jax.custom_jvp(function)
        wrapped.defjvps(lambda tangent, result, x: tangent)
        return wrapped

    functions = [jax.nn.relu, lambda x: jnp.logaddexp(x, x)]
    functions += [with_rule(jnp.sign), with_rules(jnp.sign), with_rule(jax.nn.relu), with_rules(jax.nn.relu)]
    calls = [[eqn for eqn, _ in jaxprs.equations(jax.make_jaxpr(f)(1.0)) if jaxprs.has_rule(eqn)] for f in functions]
    assert [rules.is_jax_rule(found[0]) for found in calls] == [True, True, False, False, False, False]
