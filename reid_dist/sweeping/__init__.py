"""Runs hyperparameter sweeps with Ray Tune. No other package imports Ray."""
