"""The key-value store of `jax.distributed`. Unlike a collective, it works while the devices are busy or stuck."""

import datetime
from typing import Any

import jax
from jax._src import distributed

_PREEMPTION_NOTICE = "RECEIVED_PREEMPTION_NOTICE"  # The key in XLA's `PreemptionSyncManager`.


def store() -> Any:
    """The client of the key-value store, or None outside a job of several processes."""
    return distributed.global_state.client


def claim(client: Any, key: str, value: str) -> str:
    """Set `key` unless it is set, and return the value of whoever set it first. Nobody waits."""
    try:
        client.key_value_set(key, value)
    except jax.errors.JaxRuntimeError as error:
        if "ALREADY_EXISTS" not in str(error):
            raise
        return client.key_value_try_get(key)
    return value


def peek(client: Any, key: str) -> str | None:
    """The value of `key`, or None if it is not set yet. It does not wait."""
    try:
        return client.key_value_try_get(key)
    except jax.errors.JaxRuntimeError as error:
        if "NOT_FOUND" not in str(error):
            raise
        return None


def takes_sigterm() -> bool:
    """Whether JAX's preemption service runs. It replaces the handler of SIGTERM, behind Python's back."""
    return distributed.global_state.preemption_sync_manager is not None


def has_preemption_notice() -> bool:
    """Whether any rank has had SIGTERM. JAX's own sync point is true at one step number, which a loop may skip."""
    client = store()
    return client is not None and peek(client, _PREEMPTION_NOTICE) is not None


def post_preemption_notice() -> None:
    """Tell all ranks of a preemption, as JAX's handler of SIGTERM does. Only a job's first notice counts."""
    claim(store(), _PREEMPTION_NOTICE, datetime.datetime.now(datetime.UTC).isoformat())
