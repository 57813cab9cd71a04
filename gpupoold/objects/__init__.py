"""API objects to records."""
