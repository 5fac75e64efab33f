"""Reads track files, which store the boxes and track IDs from annotation tools and trackers."""
