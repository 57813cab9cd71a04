"""The sync with a remote control plane, and the watchdog that notices when that is lost."""
