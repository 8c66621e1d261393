"""Byte-bounded frames and series."""
