"""What every component needs of aiohttp: running a server, and reading a body up to a limit."""
