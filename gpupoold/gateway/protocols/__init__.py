"""The formats of requests and replies, with no I/O.

To add a route, subclass `base.ApiProtocol` in a new file and list it in `routes.py`.
"""
