"""Where a request can go: `discovery.py` finds replicas, and `router.py` chooses one."""
