"""The families of primitives that the rewrites treat alike, by name. A name that is missing here gets no rewrite."""

from typing import Any

from perfkit._compat import jaxprs

WIDE_RANGE_FLOATS = ("bfloat16", "float32", "float64")  # The types with the range that gradients need.
MATMULS = frozenset({"dot_general", "conv_general_dilated", "ragged_dot_general"})

# These change no element, and do not move any.
COPIES = frozenset({"copy", "name", "sharding_constraint", "reshard", "pvary", "stage"})

# These only put elements in other places.
LAYOUTS = frozenset(
    {"broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "split", "concatenate", "rev", "stack", "unstack"}
)

LINEAR = COPIES | LAYOUTS | {"convert_element_type", "add", "sub", "neg"}

# Each element of the result depends on the operands' elements in its place. An operand may be a scalar, or have
# dimensions of size 1.
ELEMENTWISE = COPIES | frozenset(
    """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp clz complex conj
    convert_element_type cos cosh digamma div eq eq_to erf erf_inv erfc exp exp2 expm1 floor fma fmuladd ge gt igamma
    igammac imag integer_pow is_finite le le_to lgamma log log1p log2 logistic lt lt_to max min mul ne neg nextafter not
    one_minus_square or polygamma population_count pow real reduce_precision rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh xor
    """.split()
)

# By the name of the array method that joins the results for parts of the operand.
REDUCTIONS = {"reduce_sum": "sum", "reduce_max": "max", "reduce_min": "min", "reduce_or": "any", "reduce_and": "all"}

# These have a finite derivative wherever their results are finite.
FINITE_SLOPES = frozenset(
    {*LINEAR, *MATMULS, *REDUCTIONS, *"abs cos exp gather logistic max min mul select_n sin square tanh".split()}
)


def is_or_has_matmul(eqn: Any) -> bool:
    """Whether `eqn` is a matmul or a convolution, or has one in its bodies at any depth."""
    inside = (inner for body in jaxprs.inner_jaxprs(eqn) for inner, _ in jaxprs.equations(body))
    return eqn.primitive.name in MATMULS or any(inner.primitive.name in MATMULS for inner in inside)
