"""Reads and writes files and run directories. No module of this package imports torch at import time."""
