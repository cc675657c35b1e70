"""Every private JAX, Flax, Equinox, Orbax or Python API that perfkit uses, and every version difference.

Other packages import these modules directly. Use a library's public name wherever all supported versions have one.
`tests/compat/test_private_names.py` checks each private name of the four libraries, and fails for one that it lacks.
"""
