"""Room for waiting tenants."""
