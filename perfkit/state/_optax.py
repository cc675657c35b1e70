"""Recognising Optax's states without importing Optax."""


def is_optax_state(cls: type | None) -> bool:
    """Its transformations are named tuples too."""
    fields = getattr(cls, "_fields", None)
    return fields is not None and cls.__module__.startswith("optax.") and "update" not in fields
