"""Reading checkpoints, with one file for each format. Nothing in a file is ever run."""
