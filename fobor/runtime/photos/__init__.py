"""The one photo loader, for training, calibration and serving."""
