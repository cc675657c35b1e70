"""`compile`: signatures, donation and dispatch. Internal to perfkit."""
