"""Unlearning and audits for a plain `torch.nn.Module`, without Flower or stored files."""
