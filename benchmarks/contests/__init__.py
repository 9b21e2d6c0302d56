"""One file for each kind of work that `peers.py` times."""
