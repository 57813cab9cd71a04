"""API keys and OpenID Connect tokens. Start at `authenticator.py`."""
