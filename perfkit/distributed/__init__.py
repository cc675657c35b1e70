"""Meshes, sharding rules and agreement between processes. Internal to perfkit."""

from typing import TYPE_CHECKING

from perfkit._lazy import lazy_exports

if TYPE_CHECKING:
    from perfkit.distributed._agreement import JOB, name_ranks, open_channel, ranks_of
    from perfkit.distributed._annotations import Sightings
    from perfkit.distributed._building import build_on_mesh, make_leaves, recipe_of, run_recipe_eagerly, trace_recipe
    from perfkit.distributed._consensus import Consensus, RowCheck
    from perfkit.distributed._lockstep import Lockstep, StopVote
    from perfkit.distributed._meshes import check_attached, check_mesh, using_mesh, with_auto_axes, without_mesh
    from perfkit.distributed._placing import DistributedUtils, batch_spec, in_jax_dtype, place_state, shard, shard_batch
    from perfkit.distributed._prefetching import Prefetcher, prefetch, source_of
    from perfkit.distributed._rules import (
        SHARDING_ENTRIES,
        Rules,
        check_rules,
        own_layouts,
        own_shardings,
        prefix_entries,
        resolve_rules,
        spread_over_arguments,
        spread_prefix,
    )
    from perfkit.distributed._shard_map import shard_map
    from perfkit.distributed._shardings import (
        Axes,
        axes_of,
        canonical_sharding,
        constrain,
        default_device,
        describe_axes,
        describe_mesh,
        describe_sharding,
        fit_spec,
        free_axes,
        free_devices,
        has_devices,
        host_memory,
        in_lanes,
        in_memory,
        knowing_splits,
        may_split_weights,
        mesh_of,
        placement_of,
        traced_row_axes,
    )
    from perfkit.distributed._transfer import in_layout, is_on_cpu, is_process_local, put_arrays, together

__getattr__, __dir__ = lazy_exports(globals())
