"""Defines the networks and loads their weights."""
