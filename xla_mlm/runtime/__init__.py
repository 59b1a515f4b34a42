"""Devices, topology, collectives, launch and the TPU compiler. The only importer of torch_xla."""
