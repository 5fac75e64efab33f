"""Implements the training loop, its engines and its outputs."""
