"""Turns waiting pods and queued jobs into demands.

`tracker` keeps them up to date, and `schedulers` lists a file for each scheduler.
"""
