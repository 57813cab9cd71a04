"""The devices of Dynamic Resource Allocation: which there are, who has which, and what can be had.

A set of one node's devices is an int, with a bit for each in the order of `NodeDevices.devices`.
"""
