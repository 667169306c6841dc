"""The programs in a manual: its blocks that are marked `python`. Those marked `py` are fragments."""

import re
import subprocess
import sys

from harness import clean_environment


def programs_in(page):
    return re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)


def run_program(code, address, folder):
    """Programs name the farm `farm://TOKEN@box:20099`, or leave it to FARM_ADDRESS."""
    token, _, place = address.removeprefix("farm://").partition("@")
    (folder / "sample.py").write_text(re.sub(r"\bTOKEN\b", token, code.replace("box:20099", place)))
    environment = clean_environment(FARM_ADDRESS=address)
    subprocess.run([sys.executable, "sample.py"], cwd=folder, env=environment, check=True, timeout=110)
