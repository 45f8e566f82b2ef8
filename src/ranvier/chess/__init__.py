"""Chess: training-data formats and feature sets."""
