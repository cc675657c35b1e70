"""The file system through which `etils.epath`, and so Orbax, reaches an object store."""

from typing import Any


def stop_caching_listings(path: Any) -> None:
    """fsspec keeps a listing for ever, and answers `exists` and `stat` from it too.

    It then misses what TensorStore, another rank or another job writes. Orbax also looks for such files in the middle
    of a save, so clearing the cache now and then would not do. This holds for all of `epath` in this process.
    """
    backend = path._backend
    if hasattr(backend, "fs"):  # The local disk's and TensorFlow's have none.
        listings = backend.fs(path).dircache
        listings.use_listings_cache = False
        listings.clear()
