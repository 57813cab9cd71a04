"""Reads what a cluster has done, from a table of jobs or from Prometheus."""
