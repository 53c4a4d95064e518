"""Data sets, and how they are dealt to clients. NumPy only, so that commands start quickly."""
