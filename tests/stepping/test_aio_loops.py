"""The asyncio client on a loop that cannot watch sockets, as Windows' default one cannot."""

import asyncio

import pytest

import farm_client


class LoopLikeWindows(asyncio.SelectorEventLoop):
    add_reader, remove_reader = asyncio.AbstractEventLoop.add_reader, asyncio.AbstractEventLoop.remove_reader
    add_writer, remove_writer = asyncio.AbstractEventLoop.add_writer, asyncio.AbstractEventLoop.remove_writer


def test_such_a_loop_is_refused_with_the_remedy_before_a_worker_is_taken(shared_box, address):
    with farm_client.make("CartPole-v1", address) as env, env.snapshot() as snapshot:
        before, loop = shared_box.status()["acquires"], LoopLikeWindows()
        try:
            for start in (
                lambda: farm_client.aio.make("CartPole-v1", address),
                lambda: farm_client.aio.resume(snapshot),
            ):
                with pytest.raises(
                    farm_client.FarmError, match=r"selector event loop.*asyncio\.SelectorEventLoop"
                ):
                    loop.run_until_complete(start())
        finally:
            loop.close()
        assert shared_box.status()["acquires"] == before
