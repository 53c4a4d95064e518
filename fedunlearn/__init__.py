"""Federated unlearning that people can run, and check."""
