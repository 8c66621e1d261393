"""Plain data and NumPy: nothing here knows a framework."""
