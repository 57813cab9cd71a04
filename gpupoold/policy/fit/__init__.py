"""Whether a pod fits."""
