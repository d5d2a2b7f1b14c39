"""`python -m kvrelay` is the `kvrelay` command."""

from kvrelay.cli import main

main()
