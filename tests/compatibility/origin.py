"""Importing this records which version the process runs, in a file that is named for its pid.

A farm's workers `--import` it. Run as a program, it is the `farm` command.
"""

import os
import runpy
from pathlib import Path

import farm
import farm_client


def roots():
    return {Path(package.__file__).resolve().parents[1] for package in (farm, farm_client)}


if folder := os.environ.get("ORIGINS_FOLDER"):
    Path(folder, str(os.getpid())).write_text("\n".join(map(str, roots())))

if __name__ == "__main__":
    runpy.run_module("farm", run_name="__main__")
