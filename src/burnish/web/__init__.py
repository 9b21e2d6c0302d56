"""The local app: runs as they train, a playground for finished ones, and the same as JSON."""
