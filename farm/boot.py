"""`python boot.py MODULE ARGS...` runs the `main` of one of our modules.

Unlike `python -m`, it keeps the working directory out of `sys.path`: users have a `farm.py` of their own.
"""

import os
import sys

if __name__ == "__main__":
    package = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(package)]
    sys.path.insert(0, os.path.dirname(package))
    __import__("farm")
    sys.path.append(sys.path.pop(0))  # it may be site-packages, which must not hide PYTHONPATH
    __import__(sys.argv.pop(1), fromlist=["main"]).main()
