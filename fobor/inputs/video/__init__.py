"""Frames from video files and cameras."""
