"""The fit: from a support set, which holds the features of some photos, to a head and a threshold.

docs/fit.md explains it on one page, and gives the measurements behind each tuned number.
"""
