"""The encoder and the head, in torch. Imports no other part of fobor, and never open_clip."""
