"""Waiting on descriptors from asyncio, and having enough of them."""

import asyncio
import contextlib
import resource

# Its channel, its init, its procfs, four cgroup v1 hierarchies and five counters; a microVM has its jail's instead.
PER_SANDBOX = 12


async def readable(fd: int, timeout: float | None = None) -> bool:
    """Returns False if the time ran out first. A pidfd is readable once its process has ended."""
    loop = asyncio.get_running_loop()
    answer: asyncio.Future[bool] = loop.create_future()

    def settle(ready: bool) -> None:
        if not answer.done():
            answer.set_result(ready)

    loop.add_reader(fd, settle, True)
    timer = None if timeout is None else loop.call_later(timeout, settle, False)
    try:
        return await answer
    finally:
        loop.remove_reader(fd)
        if timer:
            timer.cancel()


def raise_descriptor_limit() -> None:
    """Each sandbox holds up to PER_SANDBOX, and the usual soft limit is 1024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
