"""Finding, decoding and framing photos."""
