"""VL-JEPA. `modeling_vljepa.py` and `processing_vljepa.py` are copied into each release."""
