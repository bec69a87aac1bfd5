"""Labelled photos, in the layouts that users and their tools store them in."""
