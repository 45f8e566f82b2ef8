"""Ranvier's training speed beside its fastest peers. Run `python -m benchmarks --help`."""
