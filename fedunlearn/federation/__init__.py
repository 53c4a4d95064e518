"""What is done to a stored federation: file requests, export, back up, restore, and verify."""
