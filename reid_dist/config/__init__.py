"""Defines the settings of a run and loads them from recipe files."""
