"""Shared uses of aiohttp: running a server, and reading a body up to a limit."""
