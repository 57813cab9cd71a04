"""What people and control planes are told. Each report is made from a `Snapshot`."""
