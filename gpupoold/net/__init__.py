"""Shared uses of aiohttp: a server (start at `serving.py`), and reading a body up to a limit."""
