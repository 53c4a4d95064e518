"""The report for a privacy officer. Only the CLI uses it: Flower's bundle holds no templates."""
