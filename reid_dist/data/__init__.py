"""Reads datasets and converts their images to augmented training batches."""
