"""Provides process groups, launcher detection, device selection and SyncBN."""
