"""Other schedulers' objects to records."""
