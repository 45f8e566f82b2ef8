"""Trained networks: loading, predicting, evaluating and importing them."""
