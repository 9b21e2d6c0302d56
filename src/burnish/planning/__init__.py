"""What fits the time and the memory."""
