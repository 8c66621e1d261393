"""The link between a run and its views in a notebook."""
