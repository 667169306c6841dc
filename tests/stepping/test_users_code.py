"""The user's factories, functions and packages behave on the farm as they do locally."""

import array
import dataclasses
import importlib.util
import os
import pickle
import sys
from collections import namedtuple
from types import SimpleNamespace

import gymnasium
import numpy as np
import PIL.Image
import pydantic
import pytest
from gymnasium.vector import AutoresetMode

import farm_client
import own_code_tools
from farm_client import pickling
from harness import assert_same, is_alive, wait_until

slow, project = pytest.mark.slow, own_code_tools.project

GAME = {
    "maze/__init__.py": "",
    "maze/config.py": """
        import dataclasses, os, pathlib
        import numpy as np

        @dataclasses.dataclass
        class Rules:
            lives: int = 3

        LEVEL, RULES, GOAL, SPEED = 1, Rules(), np.zeros(2), 1
        class Look:
            def __init__(self):
                self.colour = "red"

        LOOK, WALLS = Look(), np.random.default_rng(0).integers(1, size=1)
        PID, FOLDER = os.getpid(), pathlib.Path(__file__).parent
    """,
    "maze/env.py": """
        import os, sims
        from . import config
        from .config import SPEED

        STARTED, BUILT = False, []

        class Maze(sims.Walk):
            bonus = 0

            def __init__(self):
                global STARTED
                super().__init__()
                self.first, STARTED = not STARTED, True
                BUILT.append(1)

            def rules(self):
                return config.LEVEL, config.RULES.lives, config.GOAL.tolist(), SPEED, self.bonus

            def look(self):
                return config.LOOK.colour, config.WALLS.tolist()

            def process(self):
                return self.first, len(BUILT), config.PID == os.getpid(), str(config.FOLDER) in __file__

        def build():
            return Maze()

        def level(env):
            assert isinstance(env.unwrapped, Maze)
            return config.LEVEL

        def set_level(env, value):
            config.LEVEL = value
    """,
}


def test_factories_and_applied_functions_see_what_the_trainer_has_changed(address, project):
    maze = project.load("maze.env", GAME)
    config = maze.config
    config.LEVEL, config.RULES.lives, config.GOAL[1], maze.SPEED, maze.Maze.bonus = 2, 9, 4, 5, 6
    config.LOOK.colour, config.WALLS[0] = "blue", 8
    local = maze.build()
    with farm_client.make(maze.build, address, py_modules=[project.folder / "maze"]) as env:
        assert env.call("rules") == local.rules() == (2, 9, [0, 4], 5, 6)
        assert env.call("look") == ("blue", [8])
        assert env.call("process") == (True, 1, True, True)
        for config.LEVEL in (3, 1, 2):
            assert env.apply(maze.level) == env.apply(lambda env: config.LEVEL) == config.LEVEL
        env.apply(maze.set_level, 7)
        assert env.apply(maze.level) == env.call("rules")[0] == 7
        assert env.call("process") == (True, 1, True, True)


LOADED = {
    "quiz/__init__.py": "import gymnasium\ngymnasium.register('Quiz-v0', 'quiz.env:Quiz')",
    "quiz/config.py": """
        import json, os
        ROUNDS, PID, device = 1, os.getpid(), str(os.getpid())
        LEVEL = int(os.environ.get("QUIZ_LEVEL", 1))
        RULES, PRIZES, HINTS, TIMES = (json.loads('{"n": 1}') for _ in range(4))
        def score():
            return 1
        def slow_down():
            TIMES["n"] = 6
        def unrelated():
            device = {}
            device["n"] = 1
    """,
    "quiz/env.py": """
        import os, sims
        from . import config

        class Quiz(sims.Walk):
            size = int(os.environ.get("QUIZ_SIZE", 1))

            def facts(self):
                tables = config.RULES, config.PRIZES, config.HINTS, config.TIMES
                is_here = config.PID == int(config.device) == os.getpid()
                return config.LEVEL, *(one["n"] for one in tables), self.size, config.score(), is_here

            def rounds(self):
                return config.ROUNDS
    """,
    "coach.py": """
        import quiz.config as settings
        from quiz.env import Quiz

        def tune(args):
            from quiz.config import PRIZES
            settings.LEVEL, settings.RULES["n"] = 2, 3
            args.device = args.config.device = settings.PID
            PRIZES.update(n=4)
            hints = settings.HINTS
            hints["n"] = 5
            settings.slow_down()
            setattr(Quiz, "size", 7)
            settings.score = lambda: 8
    """,
}


def test_a_global_that_was_loaded_has_the_value_that_the_trainer_gave_it(address, project):
    coach = project.load("coach", LOADED | {"quiz/__init__.py": ""})
    coach.tune(SimpleNamespace(config=SimpleNamespace()))
    with farm_client.make(coach.Quiz, address, py_modules=[project.folder / "quiz"]) as env:
        assert env.call("facts") == coach.Quiz().facts() == (2, 3, 4, 5, 6, 7, 8, True)


def test_a_notebooks_cells_count_as_the_trainers_code(project, monkeypatch):
    quiz = project.load("quiz.env", LOADED | {"quiz/__init__.py": ""})
    cells = ["from quiz import config as c", "?c", "c.RULES['n'] = 'from a cell'"]
    monkeypatch.setattr(sys.modules["__main__"], "In", cells, raising=False)
    exec(f"{cells[0]}\n{cells[2]}", {})
    assert b"from a cell" in pickling.pickled(quiz.Quiz, "factory")


@pytest.mark.parametrize("imported", ["quiz.config", "quiz.env"])
def test_an_id_that_names_its_module_brings_changed_globals(address, project, monkeypatch, imported):
    monkeypatch.setattr(gymnasium, "register", lambda *_: None)  # nothing stays in this process's registry
    project.load(imported, LOADED)
    sys.modules["quiz.config"].ROUNDS = 3
    with farm_client.make("quiz:Quiz-v0", address, py_modules=[project.folder / "quiz"]) as env:
        assert env.call("rounds") == 3


def test_a_changed_global_that_cannot_travel_is_refused(project):
    maze = project.load("maze.env", GAME)
    maze.config.LEVEL = (level for level in range(3))
    with pytest.raises(ValueError, match=r"maze\.config\.LEVEL.*cannot be pickled.*inside the factory"):
        pickling.pickled(maze.build, "factory")


def test_the_trainers_environment_never_travels_with_its_code(make_vec, project, monkeypatch):
    envs, maze, environ, raw = (
        make_vec("CartPole-v1", 1),
        project.load("maze.env", GAME),
        os.environ,
        os.environb,
    )
    monkeypatch.setenv("TRAINERS_KEY", "a secret")
    maze.config.LEVEL = {"variables": environ}
    for code in (lambda: environ["HOME"], lambda: raw[b"HOME"], environ.get, maze.build):
        assert b"a secret" not in pickling.pickled(code, "factory")
    assert envs.apply(lambda env: "FARM_SLOT" in environ and "TRAINERS_KEY" not in environ) == (True,)


def test_an_edit_of_a_file_is_not_taken_for_a_change_by_the_trainer(project):
    maze = project.load("maze.env", GAME)
    before = pickling.pickled(maze.build, "factory")
    project.write({"maze/config.py": GAME["maze/config.py"].replace("= 1, Rules", "= 20, Rules")})
    assert pickling.pickled(maze.build, "factory") == before == pickle.dumps(maze.build, 5)


def test_what_travels_by_name_needs_no_equal_python(address, project, monkeypatch):
    maze = project.load("maze.env", GAME)
    monkeypatch.setattr("farm_client.building.recipes.PYTHON", "3.1")
    monkeypatch.setattr(pickling, "PYTHON", "3.1")
    with farm_client.make(maze.Maze, address, py_modules=[project.folder / "maze"]) as env:
        assert env.apply(maze.level) == 1
        with pytest.raises(farm_client.NotAllowed, match=r"Python 3\.1 cannot run.*module"):
            env.apply(lambda env: 1)


def test_py_modules_arrive_as_they_are_installed(address, project, monkeypatch):
    project.write({
        "one/studio/env.py": """
            import importlib.metadata, os, subprocess, sys, sims
            from studio import other

            class Studio(sims.Walk):
                def facts(self):
                    child = subprocess.check_output([sys.executable, "-Sm", "studio.other"], text=True)
                    empty = os.listdir(os.path.dirname(__file__) + "/outputs/new")
                    return other.NAME, importlib.metadata.version("my-studio"), child, empty
        """,
        "two/studio/other.py": "NAME = 'other'\nif __name__ == '__main__': print(NAME)",
        "site/my_studio-1.2.dist-info/METADATA": "Metadata-Version: 2.1\nName: my-studio\nVersion: 1.2\n",
        "site/my_studio-1.2.dist-info/direct_url.json": f'{{"url": "{(project.folder / "one").as_uri()}"}}',
    })  # fmt: skip
    (project.folder / "one/studio/outputs/new").mkdir(parents=True)
    for folder in ("site", "two", "one"):
        monkeypatch.syspath_prepend(project.folder / folder)
    studio = project.load("studio.env")
    with farm_client.make(studio.Studio, address, py_modules=[sys.modules["studio"]]) as env:
        assert env.call("facts") == ("other", "1.2", "other\n", [])


class Block(pydantic.BaseModel):
    id: int = 0


class Text(Block):
    text: str = pydantic.Field(alias="Text")


@dataclasses.dataclass
class Mark:
    x: int


@dataclasses.dataclass
class Circle(Mark):
    radius: int


class Page(pydantic.BaseModel):
    blocks: list[Block]
    named: dict[str, Block | None] = {}
    mark: Mark | None = None


class Editor:
    def reset(self, seed=None):
        return Page(blocks=[Text(Text="a"), Block()], named={"b": Text(Text="b")}, mark=Circle(1, 2)), {}

    def step(self, action: Page):
        return repr(action), 0.0, False, False, {}


def test_the_fields_of_a_subclass_arrive_or_raise(reusing_box):
    class Unknown(Block):
        url: str

    with farm_client.make(Editor, reusing_box.address) as env:
        expected = {
            "blocks": [{"id": 0, "text": "a"}, {"id": 0}],
            "named": {"b": {"id": 0, "text": "b"}},
            "mark": {"x": 1, "radius": 2},
        }
        assert_same(env.reset()[0], expected)
        page, _ = Editor().reset()
        assert env.step(page)[0] == repr(page)
        with pytest.raises(ValueError, match="no subclass Unknown of Block"):
            env.step(Page(blocks=[Unknown(url="c")]))
        assert env.step({"blocks": [{"stray": 1}]})[0] == repr(Page(blocks=[Block()]))


class Dot(Mark):
    pass


class Untyped:
    def reset(self, seed=None):
        return "", {}

    def step(self, action):
        return repr([(type(one), one) for one in action]), 0.0, False, False, {}


def test_an_env_that_names_no_action_class_gets_plain_dicts_for_subclasses(reusing_box):
    with farm_client.make(Untyped, reusing_box.address) as env:
        env.reset()
        assert env.step([Dot(1), Circle(1, 2)])[0] == Untyped().step([{"x": 1}, {"x": 1, "radius": 2}])[0]


class Rows:
    def __init__(self, values):
        self.values = values

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return self.values[index]


class Camera(gymnasium.Env):
    observation_space = gymnasium.spaces.Dict(
        image=gymnasium.spaces.Box(0, 255, (2, 2), np.uint8),
        buffer=gymnasium.spaces.Box(0, 255, (2,), np.uint8),
        rows=gymnasium.spaces.Box(0, 255, (2,), np.int64),
    )
    action_space = gymnasium.spaces.Discrete(2)

    def show(self, n):
        return {
            "image": PIL.Image.new("L", (2, 2), n),
            "buffer": array.array("B", [n, n]),
            "rows": Rows([n, n]),
        }

    def reset(self, *, seed=None, options=None):
        return self.show(1), {}

    def step(self, action):
        return self.show(9), 0.0, True, False, {}


def test_a_final_observation_that_numpy_can_read_arrives_as_its_array(make_vec):
    envs = make_vec(Camera, 1, autoreset_mode=AutoresetMode.SAME_STEP)
    envs.reset(seed=0)
    expected = {key: np.asarray(value) for key, value in Camera().show(9).items()}
    assert_same(envs.step([0])[4]["final_obs"][0], expected)


ANNOTATED = """
    from dataclasses import dataclass
    from typing import TYPE_CHECKING
    import moves
    from moves import Pass

    if TYPE_CHECKING:
        from typing import Any
        from not_installed import Tensor
        from moves import Jump

    @dataclass
    class Move:
        to: int
        note: Any = None
        extra: Tensor | None = None

    class Board:
        def __init__(self, size: Tensor = 3) -> None: ...

        def reset(self, seed: Tensor = None) -> tuple[Any, ...]:
            return "", {}

        def step(self, action: Move | Jump | Tensor[int]) -> tuple[Any, ...]:
            return type(action).__name__, 0.0, False, False, {}
"""


@pytest.mark.parametrize("in_script", [False, True], ids=["in a module", "in the script"])
def test_annotations_may_name_what_is_imported_only_for_type_checking(
    address, project, monkeypatch, in_script
):
    source = "\n    from __future__ import annotations" * (sys.version_info < (3, 14)) + ANNOTATED
    moves = "import dataclasses\nclass Pass: ...\n@dataclasses.dataclass\nclass Jump:\n    height: int"
    board = project.load("board", {"board.py": source, "moves.py": moves})
    sent = [project.folder / "moves.py", project.folder / "board.py"]
    if in_script:
        spec = importlib.util.spec_from_file_location("__main__", sent.pop())
        monkeypatch.setitem(sys.modules, "__main__", board := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(board)
    with farm_client.make(board.Board, address, py_modules=sent) as env:
        env.reset(seed=0)
        assert [env.step(action)[0] for action in ({"to": 1, "note": [2]}, {"height": 1})] == ["Move", "Jump"]
        with pytest.raises(ValueError, match="Expected `int`"):
            env.step({"to": "there"})


@slow
def test_a_game_is_refused_as_a_gymnasium_env_at_once(address):
    game = pytest.importorskip("pettingzoo.classic.rps_v2")
    for make in (
        lambda: farm_client.make_vec(game.parallel_env, 2, address),
        lambda: farm_client.make(game.env, address),
    ):
        with pytest.raises(farm_client.UnknownEnv, match="parallel_env or aec_env"):
            make()


@slow
def test_what_an_env_wrote_beside_its_code_is_gone_in_the_next_run(shared_box, project):
    source = """
        import pathlib, sims

        class Diary(sims.Walk):
            def write(self):
                path = pathlib.Path(__file__).with_name("pages.txt")
                path.write_text(text := path.read_text() + "b")
                return text
    """
    diary = project.load("diary", {"diary/__init__.py": source, "diary/pages.txt": "a"})
    for _ in range(2):
        with farm_client.make(diary.Diary, shared_box.address, py_modules=[diary]) as env:
            assert env.call("write") == "ab"
            pid = shared_box.pid_of(env)
        wait_until(lambda pid=pid: not is_alive(pid))


class Survival:
    """As crafter is where gym is not installed."""

    metadata = None
    observation_space = property(
        lambda _: namedtuple("BoxSpace", "low high shape dtype")(0, 255, (np.int64(2), 3), np.uint8)
    )
    action_space = property(lambda _: namedtuple("DiscreteSpace", "n")(1000))

    def reset(self):
        return np.ones((2, 3), np.uint8)

    def step(self, action):
        return self.reset(), 0.0, False, {}


def test_crafters_own_space_classes_are_converted(reusing_box):
    expected = gymnasium.spaces.Discrete(1000, seed=0)
    with farm_client.make(Survival, reusing_box.address) as env:
        assert env.observation_space == gymnasium.spaces.Box(0, 255, (2, 3), np.uint8)
        env.action_space.seed(0)
        env.reset()
        for _ in range(3):
            env.step(action := env.action_space.sample())
            assert action == expected.sample()
