"""`python -m retinue` is the `retinue` command."""

from retinue.cli import main

if __name__ == "__main__":
    main(prog_name="retinue")
