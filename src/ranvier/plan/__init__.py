"""The language between recipes and executors: operations over values and parameters, and their rules."""
