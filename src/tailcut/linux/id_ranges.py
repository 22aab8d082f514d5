"""Ranges of host ids, one for each namespace sandbox, so that none shares a user's quotas: see guest/c/quotas.c."""

import fcntl
import logging
import os
import struct
import weakref
from pathlib import Path

from tailcut.linux.cgroup import Cgroup
from tailcut.linux.idmap import ID_COUNT, IdMap

logger = logging.getLogger(__name__)

# Both lie above the jailed VMMs' uids. A launcher's owner is the first plus a process id, which is below 2**22.
_FIRST_OWNER = 0x7A600000
_FIRST_RANGE = 0x7AA00000
_RANGES = 8192
_FLOCK = struct.Struct("hhqqi4x")
_F_OFD_SETLK = 37


class IdRanges:
    """Numbers ranges from 1. Range 0 is the `image`'s own ids, which any number of sandboxes may share.

    A range goes with a cgroup, whose folders it comes to own. It is a locked byte of a file in the state folder, so
    workers never take the same one, and a dead one's are free.
    """

    def __init__(self, state_dir: Path, image: IdMap) -> None:
        self.word = f"{image.uid} {_FIRST_OWNER} {_FIRST_RANGE} {_RANGES}"
        self._image = image
        self._file = open(state_dir / "id-ranges.lock", "ab")  # noqa: SIM115
        self._lent: weakref.WeakKeyDictionary[Cgroup, int] = weakref.WeakKeyDictionary()
        self._free: list[int] = []
        self._last = 0
        self._ran_out = False

    def ids(self, number: int) -> IdMap:
        first = _FIRST_RANGE + (number - 1) * ID_COUNT
        return IdMap(first, first, ID_COUNT) if number else self._image

    def of(self, cgroup: Cgroup) -> int:
        """The range for whichever sandbox has this cgroup."""
        if cgroup not in self._lent:
            if number := self._free.pop() if self._free else self._take():
                weakref.finalize(cgroup, self._free.append, number)
            self.lend(cgroup, number)
        return self._lent[cgroup]

    def lend(self, cgroup: Cgroup, number: int) -> None:
        """Lets that range's root make cgroups in this one, and start commands there."""
        ids = self.ids(number)
        cgroup.lend(ids.uid, ids.gid)
        self._lent[cgroup] = number

    def close(self) -> None:
        self._file.close()

    def _take(self) -> int:
        while self._last < _RANGES:
            self._last += 1
            try:
                fcntl.fcntl(self._file, _F_OFD_SETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, self._last, 1, 0))
            except (BlockingIOError, PermissionError):
                continue
            return self._last
        if not self._ran_out:
            self._ran_out = True
            logger.warning("All %d ranges of ids are taken, so further sandboxes share one user's quotas.", _RANGES)
        return 0
