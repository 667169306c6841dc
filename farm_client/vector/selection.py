"""Methods and attributes of chosen envs of a vector."""

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from farm_client import pickling
from farm_client.core.calls import Call
from farm_client.farms import fetching
from farm_client.protocol.errors import MALFORMED, malformed
from farm_client.protocol.messages import Op
from farm_client.protocol.values import encode
from farm_client.transport.driver import Driver


class Selection:
    """Some envs of a vector env. `RemoteVectorEnv.select` returns it.

    Its methods take and return lists in the order of `indices`.

    Attributes:
        indices: The indices of the chosen envs in the vector.
    """

    def __init__(self, driver: Driver, indices: Sequence[int] | None) -> None:
        self._driver = driver
        starts = [0, *itertools.accumulate(lease.size for lease in driver.leases)]
        everyone = range(starts[-1])
        try:
            self.indices = list(everyone) if indices is None else [everyone[index] for index in indices]
        except IndexError:
            raise IndexError(f"indices is {indices}, but there are only {len(everyone)} envs.") from None
        self._shares: dict[int, tuple[int, list[int]]] = {}  # by lease: its first env, and its chosen ones
        for index in self.indices:
            number = bisect.bisect_right(starts, index) - 1
            self._shares.setdefault(number, (starts[number], []))[1].append(index - starts[number])

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Calls the method `name` of each env. If `name` is no method, its value is returned."""
        return [value for (value,) in self._ask(Op.CALL, lambda _: (name, args, kwargs))]

    def apply(
        self, function: Callable[..., Any], /, *args: Any, each: Sequence[Any] | None = None
    ) -> list[Any]:
        """Runs `function(env, *args)` on the farm for each env. `each` adds one argument for each env."""
        application, own = pickling.application(function, args), {}
        if each is not None:
            if len(each := list(each)) != (count := len(self.indices)):
                raise ValueError(f"each has {len(each)} items for {count} envs. Give one for each env.")
            own = {
                at: pickling.pickled(item, "item of each")
                for at, item in zip(self.indices, each, strict=True)
            }
        return [value for (value,) in self._ask(Op.APPLY, lambda held: (*application, [*map(own.get, held)]))]

    def has_attr(self, name: str) -> list[bool]:
        """Returns for each env whether it, or one of its wrappers, has the attribute."""
        return [found for (found,) in self._ask(Op.HAS, lambda _: (name,))]

    def get_attr(self, name: str) -> list[Any]:
        """Returns a copy of each env's attribute. For a method, that is a function that calls it."""
        answers = zip(self.indices, self._ask(Op.GET, lambda _: (name,)), strict=True)
        return [
            functools.partial(self._call_one, index, name) if is_method else value
            for index, (is_method, value) in answers
        ]

    def set_attr(self, name: str, values: Sequence[Any]) -> None:
        """Sets an attribute. `values` has an item for each chosen env."""
        if len(values) != len(self.indices):
            raise ValueError(f"{len(values)} values for {len(self.indices)} envs. Give one for each env.")
        encode(values, "values")  # so that an error names the value that cannot travel
        by_index = dict(zip(self.indices, values, strict=True))
        self._ask(Op.SET, lambda held: (name, [*map(by_index.get, held)], True))

    def restart(self) -> None:
        """Closes each env, and builds a new one in a new process. Reset them next. The others go on."""
        leases = self._driver.leases
        calls = [Call.restart(leases[number], chosen) for number, (_, chosen) in self._shares.items()]
        self._complete(calls)

    def fetch(self) -> None:
        """Brings the files of these envs, and of any that share their workers, to `fetch_to` now."""
        fetching.fetch([self._driver.leases[number] for number in self._shares])

    def _complete(self, calls: list[Call]) -> None:
        if calls:
            self._driver.submit(calls)
            self._driver.wait(calls)
        for call in calls:
            if call.errors:
                raise call.errors[0]

    def _call_one(self, index: int, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return Selection(self._driver, [index]).call(name, *args, **kwargs)[0]

    def _ask(self, op: int, arguments: Callable[[range], tuple[Any, ...]]) -> list[Any]:
        """`arguments` is given the indices of all the envs that a lease holds."""
        calls = {}
        for number, (first, chosen) in self._shares.items():
            lease = self._driver.leases[number]
            message = encode((*arguments(range(first, first + lease.size)), chosen), "arguments")
            calls[first] = Call(lease, op, message, persistent=len(self._shares) > 1)
        self._complete(list(calls.values()))
        try:
            answers = {first + own: rest for first, call in calls.items() for own, *rest in call.results}
            return [answers[index] for index in self.indices]
        except MALFORMED as error:
            raise malformed("The farm", error) from error
