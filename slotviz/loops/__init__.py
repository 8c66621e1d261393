"""Hooks into training loops, and the collector that they drive."""
