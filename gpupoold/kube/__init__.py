"""A small Kubernetes client, informer, work queue and leader election, after client-go's.

Nothing here knows about GPUs. Start at `client`.
"""
