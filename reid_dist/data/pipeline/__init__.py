"""Samples, decodes and augments labelled images into training batches."""
