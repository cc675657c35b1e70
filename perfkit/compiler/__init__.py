"""A step as a `Program`: rewriting and analysing its jaxpr, and lowering it."""

from typing import TYPE_CHECKING

from perfkit._lazy import lazy_exports

if TYPE_CHECKING:
    from perfkit.compiler._devices import fitted_to_device, why_bfloat16_is_no_faster
    from perfkit.compiler._explicit_axes import auto_axes_context, from_auto, to_auto, with_auto_axes_fallback
    from perfkit.compiler._flops import Work, count_flops, is_in_optax
    from perfkit.compiler._lineage import Lineage, output_distances, output_lineages
    from perfkit.compiler._passes import Passes
    from perfkit.compiler._primitives import is_or_has_matmul
    from perfkit.compiler._program import Donation, Program, Trace, lower
    from perfkit.compiler._python_ints import Arithmetic
    from perfkit.compiler._rewrite import Rewrite
    from perfkit.compiler._rewriting import RewriteSession
    from perfkit.compiler._specs import (
        BadArrayError,
        MisplacedError,
        NeedsJit,
        Spec,
        SpecsOf,
        devices_of_specs,
        exact_specs,
        relaxed_specs,
    )
    from perfkit.compiler._static_numbers import (
        INPUT_IN_ERROR,
        NeedsValues,
        StaticNumbers,
        are_numbers_passed,
        blaming_numbers,
        check_python_ints,
        check_silent_uses,
        comes_back_as_it_is,
        number_positions,
        settle_static_numbers,
        static_in_signature,
        static_numbers_at,
        static_numbers_of,
        substitute_numbers,
        with_static_numbers,
    )
    from perfkit.compiler.fuse import may_have_regions
    from perfkit.compiler.layers import STACKING, deepest_stack

__getattr__, __dir__ = lazy_exports(globals())
