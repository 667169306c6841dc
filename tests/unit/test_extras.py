import json
import re
import subprocess
import sys

from farm_client.support.extras import REQUIREMENTS, install_command
from harness import ROOT, clean_environment

SCRIPT = """
import sys
import farm_client
print([name for name in ("torch", "stable_baselines3", "pettingzoo", "tianshou") if name in sys.modules])

class Absent:
    def find_spec(self, name, path, target=None):
        if name in ("stable_baselines3", "pettingzoo", "tianshou"):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)

sys.meta_path.insert(0, Absent())
for adapter in ("sb3", "pettingzoo", "tianshou"):
    try:
        getattr(farm_client, adapter)
    except ImportError as error:
        print(error)
"""


def test_adapters_load_on_first_use_and_name_the_extra_that_is_missing():
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], env=clean_environment(), text=True)
    assert output.splitlines() == [
        "[]",
        "No module named 'stable_baselines3'. Install it with: pip install \"stable-baselines3>=2.6\"",
        "No module named 'pettingzoo'. Install it with: pip install \"pettingzoo>=1.25\"",
        "No module named 'tianshou'. Install it with: pip install \"tianshou>=2.0\"",
    ]


def test_one_command_installs_all_that_an_extra_needs():
    assert install_command("onnx") == 'pip install "onnxruntime>=1.18.1" "onnx>=1.17" "onnxscript>=0.6.2"'


def test_install_commands_match_the_extras_and_ask_no_index_for_our_name():
    project = (ROOT / "pyproject.toml").read_text()
    assert all(f"{extra} = {json.dumps(wanted)}" in project for extra, wanted in REQUIREMENTS.items())
    for path in (ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/*.py")):
        assert not re.search(r"pip install .?envfarm(?!\S* @ )", path.read_text()), path
