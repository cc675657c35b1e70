"""Every private JAX, Flax, Orbax or Python API that perfkit uses, and every version difference."""
