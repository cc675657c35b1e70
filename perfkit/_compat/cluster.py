"""The key-value store of `jax.distributed`. Unlike a collective, it works while the devices are busy or stuck."""

from typing import Any

import jax
from jax._src import distributed


def store() -> Any:
    """None outside a job of several processes."""
    return distributed.global_state.client


def claim(client: Any, key: str, value: str) -> str:
    """The value of whoever sets `key` first. Nobody waits."""
    try:
        client.key_value_set(key, value)
    except jax.errors.JaxRuntimeError as error:
        if "ALREADY_EXISTS" not in str(error):
            raise
        return client.key_value_try_get(key)
    return value


def peek(client: Any, key: str) -> str | None:
    try:
        return client.key_value_try_get(key)
    except jax.errors.JaxRuntimeError as error:
        if "NOT_FOUND" not in str(error):
            raise
        return None
