"""The detection study, on cached features."""
