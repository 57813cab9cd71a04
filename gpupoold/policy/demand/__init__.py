"""What tenants wait for."""
