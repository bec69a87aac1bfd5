"""CUDA memory and streams, and decoding JPEGs on the GPU."""
