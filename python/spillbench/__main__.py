"""`python -m spillbench`, for an environment whose scripts are not on PATH."""

import os
import sys

from spillbench._command import find_executable

os.execv(find_executable(), ["spillbench", *sys.argv[1:]])
