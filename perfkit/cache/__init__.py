"""Fingerprints, artifacts and the stores that hold them."""
