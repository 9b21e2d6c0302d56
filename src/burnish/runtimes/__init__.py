"""Models through ONNX Runtime, without torch. ONNX releases carry these files, and `burnish.load` uses the same."""
