"""Reads users' files, and the values in them. Start at `overlay.py`, which loads --config-dir."""
