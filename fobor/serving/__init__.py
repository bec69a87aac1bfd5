"""From sources of photos, through the detector, to sinks for its results."""
