"""One folder for each recipe, whose `SPEC` registers it. None imports another."""
