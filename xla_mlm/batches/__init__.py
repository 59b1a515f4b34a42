"""Token cache -> batches of one shape: packing, order, masking. NumPy only."""
