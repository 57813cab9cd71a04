"""Reads Kubernetes objects into the records of `api`. Start at `pods`.

Each module declares only the fields that it needs, so the rest of an object is never decoded.
"""
