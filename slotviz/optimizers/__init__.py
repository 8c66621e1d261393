"""Reading models and optimizers: one adapter per optimizer generation."""
