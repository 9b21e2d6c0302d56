"""VL-JEPA. These files are copied into its releases."""
