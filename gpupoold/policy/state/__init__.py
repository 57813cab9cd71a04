"""What is known of the cluster. Start at `ledger`, from which `inventory` counts pools' GPUs."""
