"""Whitening, term weights, thresholds and metrics, in numpy. Imports no other part of fobor."""
