"""`python -m fedunlearn`."""

from fedunlearn.cli.main import main

main()
