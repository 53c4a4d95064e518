"""Submits a job to Flower and follows it, with the processes that this takes."""
