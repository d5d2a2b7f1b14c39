"""`python -m kvrelay` is the `kvrelay` command."""

from kvrelay.cli.commands import main

main()
