"""A federation across machines: the operator's server, and what each site runs."""
