"""Replays a history through the core on virtual time, with a small scheduler of its own."""
