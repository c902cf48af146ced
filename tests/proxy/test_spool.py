import asyncio
import random
from unittest.mock import AsyncMock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.proxy.spool import IN_MEMORY, Disk, Spool

sizes = st.integers(0, 2 * IN_MEMORY)


@given(st.lists(sizes, max_size=5), sizes, sizes)
async def test_a_spool_reads_back_what_was_appended_and_frees_its_disk(appends, start, most):
    disk, data = Disk(0), b""
    spool = Spool(disk)
    for size in appends:
        spool.append(piece := random.randbytes(size))
        data += piece

    assert spool.whole() == b"".join(spool.chunks()) == data
    assert spool.read(start, most) == data[start : start + most]
    assert len(data) - IN_MEMORY <= disk.used <= len(data)
    spool.close()
    assert disk.used == 0


@pytest.mark.parametrize(("mib", "contended", "pauses"), [(20, 1, 15), (20, 0, 0), (16, 1, 0)])
async def test_only_a_very_large_body_pauses_and_only_for_others(
    monkeypatch, mib, contended, pauses
):
    spool = Spool(Disk(0, contended=lambda: contended))
    spool.append(data := random.randbytes(mib * 2**20))
    monkeypatch.setattr(asyncio, "sleep", sleep := AsyncMock())

    assert b"".join([chunk async for chunk in spool.stream()]) == data
    assert sum(call.args[0] > 0 for call in sleep.await_args_list) == pauses
    spool.close()
