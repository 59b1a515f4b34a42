"""Loading stock models, and calling them on packed rows. No torch_xla."""
