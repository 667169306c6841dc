"""Which process the kernel kills first when the box runs out of memory. The keeper imports this file too."""

FIRST = 1000
_PATH = "/proc/self/oom_score_adj"


def read() -> int:
    try:
        with open(_PATH, "rb") as file:
            return int(file.read())
    except OSError:
        return 0


def write(score: int) -> None:
    """Any process may raise its own, and lower it again as far as the last that a privileged one had set."""
    try:
        with open(_PATH, "wb", buffering=0) as file:
            file.write(b"%d" % score)
    except OSError:
        pass  # among equal scores the kernel takes the largest process, which a keeper is not
