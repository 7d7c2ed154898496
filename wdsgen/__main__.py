"""`python -m wdsgen` is the `wdsgen` command."""

import sys

from wdsgen.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
