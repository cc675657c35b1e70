"""The cache behind `perfkit.compile` and `perfkit.ejit`: its upkeep, and direct use with JAX's own stages."""

from typing import TYPE_CHECKING

from perfkit._lazy import lazy_exports

if TYPE_CHECKING:
    from perfkit.cache._artifacts import Artifact, Blob, LoadError, memory_bytes_of
    from perfkit.cache._bundle import (
        BundleContents,
        adopt_bundle,
        blobs_in,
        bundle_bytes,
        bundle_of_records,
        check_bundle,
        gather_contents,
        manifests_in,
        pack_bundle,
        records_in,
    )
    from perfkit.cache._compiling import compile_on_trial, compile_once, is_compiled, store
    from perfkit.cache._disk import CacheFiles, CrashMarker
    from perfkit.cache._explain import (
        changed_names,
        changes_between,
        describe_artifact,
        guard_changes,
        judge_artifact,
        nearest_change,
        own_key,
    )
    from perfkit.cache._lookup import Found, GuardCheck, Stores
    from perfkit.cache._manifest import (
        BUILD_PREFIX,
        HOW_TO_TRUST,
        KEY_VARIABLE,
        MAX_MANIFEST_BYTES,
        Manifest,
        NewerFormatError,
        Request,
        StrangerError,
        check_trust,
        current_key,
        existing_key,
        name_pattern,
        read_sealed_file,
        seal_manifest,
    )
    from perfkit.cache._native_builds import (
        BUILD_ENTRY_POINT,
        build_call_name,
        build_store,
        build_store_faults,
        build_target,
        builds_called_in,
        changed_build_input,
        digest_file,
        has_builds,
        make_build,
        register_build,
        stored_builds,
        use_build,
    )
    from perfkit.cache._ported import (
        get_hash_of_lowering,
        get_safe_hash_int,
        hash_fn,
        load_compiled_fn,
        save_compiled_fn,
        smart_compile,
    )
    from perfkit.cache._programs import (
        Outline,
        exact_digest,
        guard_partitioning_rules,
        outline_difference,
        outline_of,
        portable_digest,
    )
    from perfkit.cache._records import (
        Suspect,
        add_record,
        delete_record_files,
        distrust,
        find_record,
        is_distrusted,
        is_unconfirmed,
        record_files,
        set_unconfirmed,
        suspect_key,
    )
    from perfkit.cache._settings import cache_directory, forces_recompile, is_cache_enabled, key_file, max_cache_bytes
    from perfkit.cache._starts import STATE_START, Start, StartChoices, note_start, parse_starts, starts_to_json
    from perfkit.cache._stores import PROCESS_STORE, MemoryStore, store_users
    from perfkit.cache._target import (
        cpu_features,
        describe_unattached,
        keep_target_flags,
        target_flags,
        target_hardware,
        target_settings,
    )
    from perfkit.cache._upkeep import (
        cache_stats,
        clear_cache,
        clear_thread_local_cache,
        load_cached_functions,
        version_info,
    )

__all__ = [
    "cache_stats",
    "clear_cache",
    "clear_thread_local_cache",
    "get_hash_of_lowering",
    "get_safe_hash_int",
    "hash_fn",
    "load_cached_functions",
    "load_compiled_fn",
    "save_compiled_fn",
    "smart_compile",
    "version_info",
]

__getattr__, __dir__ = lazy_exports(globals())
