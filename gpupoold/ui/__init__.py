"""A live, read-only page of what is lent and why."""
