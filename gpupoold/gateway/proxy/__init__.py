"""Carries a request through as many upstreams as it needs. Start at `exchange.py`."""
