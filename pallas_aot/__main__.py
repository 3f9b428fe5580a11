"""The entry point of `python -m pallas_aot`, which is equivalent to the `pallas-aot` command."""

from pallas_aot.cli import main

if __name__ == "__main__":
    main(prog_name="pallas-aot")
