"""Changing a bundle where it is deployed, with no torch and no network: teach, calibrate and undo."""
