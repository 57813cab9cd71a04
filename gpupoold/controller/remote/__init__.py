"""The sync with a remote control plane."""
