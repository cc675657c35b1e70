"""A restart's view of the cache, without the cost of a new process."""

import perfkit


def afresh(function, *args, **options):
    """The result and status of a call that has only the disk cache to go by."""
    perfkit.cache.clear_cache()
    step = perfkit.compile(function, **options)
    return step(*args), step.status()
