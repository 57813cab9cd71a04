"""Divides workloads among a fleet of clusters, whose operators report to it.

`server.py` takes a report, `fleet.py` answers it, and `balance.py` does the dividing.
"""
