"""APIs that are served from an engine's chat completions, so that their streams can move.

Each has a file that turns its requests into chat's, and one that turns chat's replies into its own.
"""
