"""Logs, metrics, traces and health probes, each in a file of its own."""
