"""`python -m flashover` is the command, for an environment whose scripts are not on the path."""

import os
import sys

from ._process import find_binary

if __name__ == "__main__":
    binary = find_binary()
    os.execv(binary, [binary, *sys.argv[1:]])
