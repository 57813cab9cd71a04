"""What is known of the cluster: the ledger of every node, and each pool's inventory of GPUs."""
