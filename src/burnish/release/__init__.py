"""Export, model card and verification."""
