"""The training loop, the files of a run, and trained models."""
