"""A real control plane on loopback, with simulated GPU nodes.

Start at `cluster`, which joins `control_plane` to the simulated `kubelets`. Each of their pods
runs a `container`, and a borrower's container runs the simulated `engine`.
"""
