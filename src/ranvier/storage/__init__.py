"""The files of models and runs."""
