"""A federation on one machine: setting it up, playing its sites' staff, and running Flower."""
