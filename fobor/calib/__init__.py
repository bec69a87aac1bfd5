"""All that is learned from features: a support set in, a head and a threshold out. It needs no torch."""
