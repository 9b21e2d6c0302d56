"""The refine head, and the model that a release of it carries."""
