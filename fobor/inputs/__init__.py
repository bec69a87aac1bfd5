"""Files, folders, data sets, video and cameras, turned into pixels with their origin."""
