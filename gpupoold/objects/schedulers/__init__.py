"""Reads other schedulers' objects and annotations. `integrations` lists a file for each."""
