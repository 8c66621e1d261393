"""A file for each family of findings in training. docs/findings.md states their thresholds."""
