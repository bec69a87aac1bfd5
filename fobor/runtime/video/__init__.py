"""Frames of video files and of cameras, through PyAV. It is imported only when one is opened."""
