"""The one training loop, with its schedules and monitors. It knows no recipe."""
