"""The tables of jobs and the lists of nodes that `gpupoold simulate` reads."""

import math
import tempfile
from pathlib import Path
from zoneinfo import ZoneInfo

from hypothesis import given

from gpupoold.history.layout import Layout
from gpupoold.history.nodes import read_nodes
from gpupoold.history.table import read_jobs
from gpupoold.settings.errors import UserError
from tests.history import test_nodes as nodes
from tests.history import test_table as tables
from tests.support.fuzz import edited, encoded

TABLES = (
    tables.TEXT,
    tables.SACCT,
    tables.starting("3/14/2027 1:05 PM CET", "4 March 2027 10:00 GMT+1"),
    "start;end;gpus\n46450,5;46451,25;0,5\n46452,5;;2\n",
    "start,duration,gpus\n0,1-02:03:04,1\n5,1h30m,2\n",
)


def read(data, reader):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "file")).write_bytes(data)
        try:
            return reader(path)
        except UserError as error:
            assert str(error).isprintable()
            return None


@given(edited([each.encode() for each in TABLES]))
def test_a_table_gives_jobs_that_can_be_replayed_or_a_refusal(data):
    if result := read(data, lambda path: read_jobs(path, Layout(), ZoneInfo("Europe/Berlin"))):
        jobs, notes = result
        assert all(0 < job.duration < math.inf and job.gpus >= 1 for job in jobs)
        assert 0 < jobs[0].start <= jobs[-1].start < 2**32
        assert all(map(str.isprintable, notes))


@given(edited([nodes.TABLE.encode(), nodes.SAVED["YAML"][0].encode()]) | encoded(nodes.node()))
def test_a_list_of_nodes_gives_distinct_nodes_or_a_refusal(data):
    found = read(data, lambda path: read_nodes(str(path), nodes.LIKE)) or ()
    assert len({each.name for each in found}) == len(found)
    assert all(amount > 0 for each in found for amount in each.allocatable.values())
