"""Flower strategies for training, and one file for each way of answering a request."""
