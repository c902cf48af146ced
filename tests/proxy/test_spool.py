import asyncio
import io
import random
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.proxy import spool as module
from gateway.proxy.spool import IN_MEMORY, Disk, Spool
from gateway.settings.values import MiB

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


@pytest.mark.parametrize(("mib", "quiet", "paced"), [(20, 60, 4), (20, 0, 0), (15, 60, 0)])
async def test_only_a_very_large_body_gives_way_and_only_to_recent_requests(
    gateway, upstream, monkeypatch, mib, quiet, paced
):
    monkeypatch.setattr(module, "_QUIET", quiet)
    monkeypatch.setattr(module, "asyncio", watched := Mock(wraps=asyncio))

    await gateway.post(body=io.BytesIO(body := random.randbytes(mib * MiB)))

    assert upstream.runs[0].body == body
    seconds = sum(call.args[0] for call in watched.sleep.call_args_list)
    assert seconds * module._PACE / MiB == pytest.approx(2 * paced, abs=1)  # In, and then out.
