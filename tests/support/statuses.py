"""Statuses of farms that a test cannot afford to run, made from a real one's."""

TOKENS = [
    {"name": "", "workers": 0, "snapshots": 0, "waiting": 0, "max_workers": None},
    {"name": "vision", "workers": 1, "snapshots": 2, "waiting": 3, "max_workers": 4},
]


def enlarged(status):
    """1,000 copies of a held worker. The lower its number, the older; number 700 is in a long call."""
    model = next(worker for worker in status["workers"] if worker["lease"])
    workers = [
        model
        | {"name": f"w{number:08d}", "lease": f"a{number:07d}", "slot": number, "state": "held"}
        | {"env": "Sudoku-v0" if number % 4 else "Wordle-v0", "holder": f"gpu:{number % 100}"}
        | {"age": 5000 - number, "busy": 47.0 * (number == 700), "total_memory": (number + 1) << 20}
        for number in range(1000)
    ]
    return status | {"workers": workers, "capacity": 1000, "leases": 1000}


def shared(status):
    workers = [worker | {"token": worker["lease"] and "vision"} for worker in status["workers"]]
    counts = {"snapshots": 2, "max_snapshots": 9, "replay_snapshots": 5}
    return status | counts | {"tokens": TOKENS, "workers": workers}


def unshared(status):
    return status | {"tokens": TOKENS[:1]}
