"""Random PyTorch programs through the backend, against eager mode."""

import argparse
import importlib.util
import sys

from tests.backend.programs.campaign import run


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.backend.programs", description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="of the first program")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--minutes", type=float, help="stop after so long")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--ptx", action="store_true", help="run compiled PTX on the CPU, with ptxsim")
    parser.add_argument("--verbose", action="store_true", help="also print what differs with no backend")
    options = parser.parse_args()
    if options.ptx and not importlib.util.find_spec("ptxsim"):
        parser.error("--ptx needs ptxsim on the PYTHONPATH")
    return run(options)


if __name__ == "__main__":
    sys.exit(main())
