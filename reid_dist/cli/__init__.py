"""Implements the command-line interface."""
