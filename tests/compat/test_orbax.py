"""What the `orbax` modules of `_compat` and the refusal of URLs rely on. tests/checkpoint runs the rest."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fsspec.dircache import DirCache

from perfkit._compat import orbax_arrays, orbax_manager
from perfkit._compat.orbax import ocp


def test_orbax_takes_any_other_url_for_a_relative_path():
    with pytest.raises(ValueError, match="should be absolute"):
        orbax_arrays.tensorstore_utils.build_kvstore_tspec("nosuchscheme://bucket/run")


def test_a_cache_of_listings_can_be_turned_off_after_it_is_made():
    listings = DirCache()
    listings.use_listings_cache = False
    listings["folder"] = []
    assert "folder" not in listings


def test_another_primary_host_reaches_one_handlers_writers_and_no_others():
    handler = orbax_arrays.PyTreeHandler(ocp.options.MultiprocessingOptions(primary_host=1))
    orbax_manager.set_primary_host(handler, 1)
    writers = handler._handler_impl._type_handler_registry
    assert [writers.get(type(leaf))._primary_host for leaf in (np.ones(1), jnp.ones(1))] == [1, 1]
    assert ocp.type_handlers.get_type_handler(jax.Array)._array_metadata_store.primary_host == 0


def test_the_count_of_operations_only_goes_forward():
    count = orbax_manager.operation_count() + 3
    orbax_manager.skip_to_operation(count)
    orbax_manager.skip_to_operation(0)
    assert orbax_manager.operation_count() == count
