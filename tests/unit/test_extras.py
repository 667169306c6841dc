import subprocess
import sys

from harness import clean_environment

SCRIPT = """
import sys
import farm_client
print([name for name in ("torch", "stable_baselines3", "pettingzoo") if name in sys.modules])

class Absent:
    def find_spec(self, name, path, target=None):
        if name in ("stable_baselines3", "pettingzoo"):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)

sys.meta_path.insert(0, Absent())
for adapter in ("sb3", "pettingzoo"):
    try:
        getattr(farm_client, adapter)
    except ImportError as error:
        print(error)
"""


def test_adapters_load_on_first_use_and_name_the_extra_that_is_missing():
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], env=clean_environment(), text=True)
    assert output.splitlines() == [
        "[]",
        "No module named 'stable_baselines3'. Install it with: pip install 'envfarm[sb3]'",
        "No module named 'pettingzoo'. Install it with: pip install 'envfarm[pettingzoo]'",
    ]
