"""Healthy runs, which must stay quiet, and planted faults, which must be found."""
