"""Reads the GPU code in a file, for `fatattn inspect`."""
