import json

import jax
import jax.numpy as jnp
import lineax

from perfkit._compat import treedefs


def test_a_solvers_tags_are_stored_by_name():
    """An Optimistix solution holds such an operator."""
    treedef = jax.tree.structure(lineax.MatrixLinearOperator(jnp.eye(2), lineax.positive_semidefinite_tag))
    stored = json.dumps(treedefs.Encoder().treedef(treedef))
    assert treedefs.Decoder().treedef(json.loads(stored)) == treedef
