"""Programs, and the words that they are made of.

A word is a function whose parameters each have a few choices, the simplest first. The text leaves those out.
"""

import ast
from collections.abc import Callable
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Word:
    function: Callable
    weight: float
    when: Callable  # given the setting: whether a program may have this word
    choices: dict[str, tuple]  # a value that is repeated is likelier

    def line(self, **arguments):
        if unknown := arguments.keys() - self.choices.keys():
            raise ValueError(f"{self.function.__name__} has no parameter {unknown.pop()}.")
        return Line(self, {name: values[0] for name, values in self.choices.items()} | arguments)

    def draw(self, random):
        return self.line(**{name: random.choice(values) for name, values in self.choices.items()})


@dataclass(frozen=True)
class Line:
    word: Word
    arguments: dict

    @property
    def name(self):
        return self.word.function.__name__

    def but(self, **arguments):
        return self.word.line(**self.arguments | arguments)

    def simpler(self):
        for name, values in self.word.choices.items():
            if (present := self.arguments[name]) in values:
                earlier = dict.fromkeys(values[: values.index(present)])
                yield from (self.but(**{name: value}) for value in earlier)

    def __str__(self):
        given = {name: one for name, one in self.arguments.items() if one != self.word.choices[name][0]}
        return f"{self.name}({', '.join(f'{name}={value!r}' for name, value in given.items())})"


class Vocabulary(dict):
    """Words by name. Calling it gives a decorator that adds one. All have the `common` parameters."""

    def __init__(self, **common):
        self._common = common

    def __call__(self, weight, when=lambda setting: True, **choices):
        def add(function):
            self[function.__name__] = Word(function, weight, when, choices | self._common)
            return function

        return add

    def sample(self, setting, random, count):
        """Words that the setting allows, by weight. One may come several times."""
        words = [word for word in self.values() if word.when(setting)]
        return random.choices(words, [word.weight for word in words], k=count)


@dataclass(frozen=True)
class Program:
    head: Line  # makes the setting
    lines: tuple[Line, ...]

    @classmethod
    def parse(cls, text, words):
        def line(call):
            arguments = {one.arg: ast.literal_eval(one.value) for one in call.keywords}
            return words[call.func.id].line(**arguments)

        head, *lines = (line(statement.value) for statement in ast.parse(text.strip()).body)
        return cls(head, tuple(lines))

    @property
    def setting(self):
        return self.head.word.function(**self.head.arguments)

    def makes_sense(self):
        setting = self.setting
        return setting.makes_sense() and all(line.word.when(setting) for line in self.lines)

    def simpler(self):
        """The programs that are one edit simpler, the boldest edits first."""
        lines, size, edits = self.lines, len(self.lines), []
        while size := size // 2:
            edits += [lines[:at] + lines[at + size :] for at in range(0, len(lines), size)]
        shorter = [replace(self, lines=edit) for edit in edits]
        plainer = [replace(self, head=head) for head in self.head.simpler()] + [
            replace(self, lines=(*lines[:at], simpler, *lines[at + 1 :]))
            for at, line in enumerate(lines)
            for simpler in line.simpler()
        ]
        return [program for program in shorter + plainer if program.makes_sense()]

    def __str__(self):
        return "; ".join(map(str, (self.head, *self.lines)))
