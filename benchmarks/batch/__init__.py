"""Batch work: how busy it keeps engines, what it costs other requests, and what it survives."""
