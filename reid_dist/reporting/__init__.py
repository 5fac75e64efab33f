"""Writes self-contained HTML reports for runs, run comparisons and evaluations."""
