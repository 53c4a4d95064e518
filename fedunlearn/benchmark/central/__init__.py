"""The centralized job: train with and without a forget set, and score a method between the two."""
