"""``python -m anymamba``: the command line."""

import sys

from anymamba._cli import main

if __name__ == "__main__":
    sys.exit(main())
