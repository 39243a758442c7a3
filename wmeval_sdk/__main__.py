"""`python -m wmeval_sdk`, which is how torchrun starts the command line."""

from wmeval_sdk.cli import main

main()
