"""Computes retrieval metrics from query and gallery features."""
