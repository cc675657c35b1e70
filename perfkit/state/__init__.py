"""Live objects to flat arrays and back. Internal to perfkit."""

from typing import TYPE_CHECKING

from perfkit._lazy import lazy_exports

if TYPE_CHECKING:
    from perfkit.state._abstract import (
        NeedsValuesError,
        Recipe,
        Template,
        instantiate,
        template_of_function,
        template_of_state,
    )
    from perfkit.state._binding import Binding
    from perfkit.state._call import (
        POSITIONAL,
        Alias,
        Call,
        KeyPath,
        Level,
        Part,
        argument_of,
        parameters_of,
        parts_of,
        path_names,
        path_text,
        positional_names,
    )
    from perfkit.state._changes import (
        Changes,
        apply_changes,
        check_mutable,
        decode_changes,
        encode_changes,
        find_changes,
        replacements,
        table_of_outputs,
    )
    from perfkit.state._graph import (
        Cell,
        Entry,
        Graph,
        Node,
        Object,
        Ref,
        Rule,
        Slot,
        Tree,
        UnsupportedLeafError,
        Walker,
        blank_object,
        build_tree,
        is_traceable,
        leaves_in,
        leaves_of,
        merged_tree,
        unflatten,
    )
    from perfkit.state._kinds import (
        KINDS,
        LIVE,
        MODULES,
        Kind,
        Static,
        is_hashable,
        is_inexact_array,
        is_module_type,
        is_namespace,
        is_optax_state,
    )
    from perfkit.state._mappings import as_pytree
    from perfkit.state._positions import Position, has_position

__getattr__, __dir__ = lazy_exports(globals())
