"""Random programs that cross the client's features with faults, beside a local twin.

A program is one line of text: a setting, and then operations and faults.

    setting(client='vector', envs=3); snapshot(); kill(after=4); rollouts(in_flight=2); restore()

| File           | Job                                                                         |
|----------------|-----------------------------------------------------------------------------|
| settings.py    | What holds for a whole program: its client, its envs and its farm           |
| operations.py  | What a trainer does. To add one, write a function there                     |
| faults.py      | What happens to it meanwhile. To add one, write a generator there           |
| language.py    | Programs as text: declaring their words, parsing and simplifying them       |
| writing.py     | The program of a seed                                                       |
| striking.py    | When faults strike, and Ctrl-C                                              |
| trainer.py     | Runs one program, and looks for what it has left behind                     |
| pair.py        | A remote env and its twin, and the verdict on each result                   |
| clients.py     | Each kind of remote env and its twin, behind the same few methods           |
| twins.py       | The local envs, which also play rollouts                                    |
| simulators.py  | What runs on the farm: an env, a game and policies                          |
| sites.py       | A farm and the link to it, seen from outside                                |
| lane.py        | A process that runs programs one after another, on farms that it keeps      |
| campaign.py    | Many programs on several lanes, and the search for the shortest that fails  |

Only the public API, the status, the processes and the state directory are used, so any checkout can be tried.
"""
