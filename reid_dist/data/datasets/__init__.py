"""Reads, labels, splits and validates image datasets."""
