"""Runs trained models for feature extraction, evaluation, search and export."""
