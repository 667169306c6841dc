"""How the operator's commands reach one farm or a fleet."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

import click

from farm_client.farms.address import Addresses, resolve
from farm_client.farms.connection import Connection
from farm_client.protocol.errors import FarmError
from farm_client.support.parallel import in_parallel

T = TypeVar("T")


def find(addresses: Addresses, seconds: float | None = None) -> list[Connection]:
    """`seconds` is for looking up names. An empty address, as from an unset variable, is a mistake."""
    try:
        found = resolve(None if addresses == () else addresses, seconds=seconds)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    if not found:
        raise click.ClickException("The farm file lists no farm. Write one address a line.")
    return [Connection(address) for address in found]


def ask(farms: Sequence[Connection], question: Callable[[Connection], T]) -> list[T | FarmError]:
    """All at once, so that a fleet takes no longer than its slowest farm."""
    answers: list[T | FarmError] = []
    for answer in in_parallel(question, farms):
        if isinstance(answer, Exception) and not isinstance(answer, FarmError):
            raise answer
        answers.append(answer)
    return answers


def tell(farms: Sequence[Connection], order: Callable[[Connection], str]) -> None:
    """Prints a line for each farm, and exits with 1 if one failed."""
    answers = ask(farms, order)
    for farm, answer in zip(farms, answers, strict=True):
        if isinstance(answer, FarmError):
            click.echo(f"Error: {answer}", err=True)
        else:
            click.echo(f"{farm.name} {answer}")
    if any(isinstance(answer, FarmError) for answer in answers):
        raise click.exceptions.Exit(1)


def search(addresses: Addresses, question: Callable[[Connection], T | None], missing: str) -> T:
    """The answer of the one farm that has it. Other farms' failures matter only if none has."""
    answers = ask(find(addresses), question)
    for answer in answers:
        if answer is not None and not isinstance(answer, FarmError):
            return answer
    failures = [str(answer) for answer in answers if answer is not None]
    raise click.ClickException(" ".join([missing] * (None in answers) + failures))
