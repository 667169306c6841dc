"""One target under atheris: python -m fuzzing.engine TARGET [libFuzzer's arguments]."""

import random
import resource
import sys
import warnings

import atheris
import psutil

with atheris.instrument_imports(
    include=[
        "farm_client.protocol",
        "farm_client.farms.address",
        "farm.daemon.rpc.gate",
        "farm.worker.guest.wire",
    ]
):
    from farm_client.protocol import limits
    from fuzzing import trees
    from fuzzing.targets import TARGETS

INPUT_BYTES = 8192
INPUT_SECONDS = 30
MEMORY_BYTES = 512 << 20  # address space on top of what the imports took, so untouched pages count too


def mutate(data: bytes, most: int, seed: int) -> bytes:
    """Changing bytes seldom leaves a tree whole, so two times in three we change nodes instead."""
    mutant = trees.mutate(data, random.Random(seed)) if seed % 3 else None
    return mutant if mutant and len(mutant) <= most else atheris.Mutate(data, most)


def main() -> None:
    target = TARGETS[sys.argv.pop(1)]
    warnings.simplefilter("ignore")
    limits.MESSAGE_BYTES = MEMORY_BYTES // 16  # a sound frame may inflate up to this
    cap = psutil.Process().memory_info().vms + MEMORY_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    flags = [f"-max_len={INPUT_BYTES}", f"-timeout={INPUT_SECONDS}"]
    atheris.Setup([*sys.argv, *flags], target.run, **({"custom_mutator": mutate} if target.is_tree else {}))
    atheris.Fuzz()


if __name__ == "__main__":
    main()
