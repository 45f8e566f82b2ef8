"""Ranvier: a fast trainer for feed-forward networks with sparse or dense inputs."""
