"""The classifier, its weights, and the hardware that it runs on. Plain PyTorch."""
