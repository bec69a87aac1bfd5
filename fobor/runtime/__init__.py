"""Bundles, photo loading, engines and the batch pipeline. Needs no torch."""
