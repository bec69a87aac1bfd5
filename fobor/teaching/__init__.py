"""Fitting a bundle's head to photos, for export, teach and calibrate. It needs no PyTorch."""
