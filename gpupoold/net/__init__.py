"""Shared uses of aiohttp: a server (start at `serving.py`), a client, and reading a body."""
