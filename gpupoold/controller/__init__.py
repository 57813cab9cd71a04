"""The operator: it feeds the core from a cluster, and carries out the actions that come back.

`operator` runs the process, `informers` feed the core, and `leader` hands each action to the part
that carries it out. Nothing here decides who starts or leaves.
"""
