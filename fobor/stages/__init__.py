"""The stages on either side of `calib`'s fit: encode, from photos to a support set, and compose, to a bundle's files.

They need no torch, so `export` and the commands that change a bundle on its device share them.
"""
