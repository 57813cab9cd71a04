import csv
import gzip
import io
import re
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from gpupoold.history import table
from gpupoold.history.layout import Layout
from gpupoold.history.records import Job
from gpupoold.settings.errors import UserError

BERLIN = "Europe/Berlin"
TEXT = """\
timestamp,duration,num_gpus,gpu_time,cluster
2027-03-14 13:05:00,5400.0,8,43200.0,red
2027-03-04 01:05:30,66.5,1,66.5,blue
"""


def at(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()


JOBS = [Job(at("2027-03-04 01:05:30"), 66.5, 1), Job(at("2027-03-14 13:05"), 5400, 8)]


@pytest.fixture
def read(tmp_path):
    def read(data, zone="UTC", **layout):
        path = tmp_path / "jobs.csv"
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        jobs, notes = table.read_jobs(path, Layout(**layout), ZoneInfo(zone))
        return jobs, "\n".join(notes)

    return read


def starting(*starts):
    return "start;duration;gpus\n" + "".join(f"{each};60;1\n" for each in starts)


def lasting(*durations, name="duration", separator=";"):
    text = io.StringIO()
    rows = [("start", name, "gpus"), *(("2027-03-04 10:00", each, 1) for each in durations)]
    csv.writer(text, delimiter=separator).writerows(rows)
    return text.getvalue()


SAVED = {
    "as it is": TEXT,
    "semicolons and decimal commas": TEXT.replace(",", ";").replace(".", ","),
    "tabs in UTF-16": TEXT.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "bars": TEXT.replace(",", "|"),
    "a BOM and a line for Excel": ("sep=~\n" + TEXT.replace(",", "~")).encode("utf-8-sig"),
    "quotes and spaces": re.sub("[^,\n]+", r' "\g<0>"', TEXT),
    "names as words": TEXT.replace("timestamp,duration,num_gpus", "Start ,DURATION (s), Num GPUs"),
    "a title": 'GPUs, by "start"; March\nDuration:,30 days\n,,,,\n' + TEXT,
    "empty rows and columns": re.sub("(?m)^(.+)$", ",\\1,,\n,,,\n \n", TEXT),
    "a line break in a cell": TEXT.replace("red", '"r\ned"').replace("num_gpus", '"num\ngpus"'),
    "totals": TEXT + "Total,5466.5,9,43266.5,\nExported by the portal\n",
    "two files joined": TEXT.replace("red\n", "red\n\ufeff" + TEXT.partition("\n")[0] + "\n"),
}


@pytest.mark.parametrize("data", SAVED.values(), ids=SAVED)
def test_a_table_reads_the_same_however_it_was_saved(read, data):
    assert read(data)[0] == JOBS


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%dT%H:%M:%S",
        "%Y/%m/%d %H:%M:%S",
        "%Y%m%d%H%M%S",
        "%-m/%-d/%Y %-I:%M:%S %p",
        "%d/%m/%Y %H:%M:%S",
        "%d-%m-%y %H:%M:%S",
        "%d.%m.%Y, %H:%M:%S",
        "%H:%M:%S %d.%m.%Y",
        "%-d %b %Y %H:%M:%S",
        "%d-%b-%y %H:%M:%S",
        "%A, %B %-d, %Y %-I:%M:%S %p",
        "%a %b %d %H:%M:%S %Z %Y",
        "%Y-%m-%d %H:%M:%S%z",
        "%Y-%m-%d %H:%M:%S %z %Z",
        "%m/%d/%Y %H:%M:%S GMT%z",
    ],
)
def test_dates_are_read_in_any_spelling_in_summer_and_winter(read, spelling):
    first = datetime(2027, 3, 4, tzinfo=ZoneInfo(BERLIN))
    moments = [first + timedelta(seconds=n * 200_003) for n in range(20)]
    jobs, _ = read(starting(*(each.strftime(spelling) for each in moments)), BERLIN)
    assert [job.start for job in jobs] == [each.timestamp() for each in moments]


@pytest.mark.parametrize(
    ("text", "layout", "start", "note"),
    [
        ("2027-03-04 13:05", {}, "2027-03-04 12:05", "no offset are in Europe/Berlin"),
        ("2027-03-04T13:05:00Z", {}, "2027-03-04 13:05", ""),
        ("3/4/2027 1:05 PM", {"date_order": "mdy"}, "2027-03-04 12:05", "as 4 March 2027, 13:05"),
        ("3/4/2027 1:05 PM", {"date_order": "dmy"}, "2027-04-03 11:05", "as 3 April 2027"),
        ("3/3/2027 1:05", {}, "2027-03-03 00:05", ""),
        ("04.03.2027", {}, "2027-03-03 23:00", "(?s)as 4 March.*every job starts at midnight"),
        ("46450,54513889", {}, "2027-03-04 12:05", "spreadsheet's days"),
        ("1804165500", {}, "2027-03-04 13:05", "Unix seconds"),
        ("1804165500500", {}, "2027-03-04 13:05:00.5", "Unix milliseconds"),
        ("3600", {}, "2024-01-01 00:00", "2024-01-01 00:00 in Europe/Berlin stands.*weekdays"),
    ],
)
def test_a_note_says_how_times_were_read(read, text, layout, start, note):
    (job,), notes = read(starting(text), BERLIN, **layout)
    assert job.start == at(start)
    assert re.search(note, notes)


def test_an_end_settles_the_order_of_the_starts_too(read):
    (job,), _ = read("start,end,gpus\n3/4/2027 10:00,3/14/2027 10:00,1")
    assert job == Job(at("2027-03-04 10:00"), 10 * 86400, 1)


def test_a_header_may_say_that_its_times_are_in_utc(read):
    assert read(TEXT.replace("timestamp", "Start (UTC)"), BERLIN)[0] == JOBS


def test_a_job_lasts_its_true_time_while_the_clocks_change(read):
    text = (
        "start,end,gpus\n2027-10-31 01:00,2027-10-31 04:00,1\n2027-10-31 02:50,2027-10-31 02:10,1"
    )
    assert [job.duration for job in read(text, BERLIN)[0]] == [4 * 3600, 20 * 60]


@pytest.mark.parametrize(
    ("text", "layout", "seconds"),
    [
        (lasting("1.234", "12,5"), {}, [1234, 12.5]),
        (lasting("1.234", "12.5"), {}, [1.234, 12.5]),
        (lasting("1.234", "1.234.567"), {}, [1234, 1234567]),
        (lasting("1,234", "1,234.5"), {}, [1234, 1234.5]),
        (lasting("1\u202f234,5", "1'234"), {}, [1234.5, 1234]),
        (lasting("1.234", separator=","), {}, [1.234]),
        (lasting("1.234"), {"decimal_mark": "comma"}, [1234]),
        (lasting("1,234"), {"decimal_mark": "comma"}, [1.234]),
        (lasting("1.5E+03", "26:03:04", "1-02:03:04"), {}, [1500, 93784, 93784]),
        (lasting("1 day, 2:03:04.5", "1h 30m"), {}, [93784.5, 5400]),
        (lasting("1.5", "0:00:10", name="Duration in hours"), {}, [5400, 10]),
        (lasting("2", name="wallMinutes"), {"duration_column": "wallminutes"}, [120]),
    ],
)
def test_numbers_are_read_as_the_rest_of_their_column_suggests(read, text, layout, seconds):
    assert [job.duration for job in read(text, **layout)[0]] == seconds


def test_flags_name_other_columns_and_win_over_known_names(read):
    text = "start,duration,gpus,von,bis,Karten\nx,x,x,2027-03-04 10:00,2027-03-04 11:00,2"
    jobs, _ = read(text, start_column="Von", end_column="bis", gpus_column="karten")
    assert jobs == [Job(at("2027-03-04 10:00"), 3600, 2)]


def test_a_start_wins_over_a_submission_which_is_used_only_with_a_note(read):
    text = "submit_time,start,end,gpus\n2027-03-04 09:00,2027-03-04 10:00,2027-03-04 11:00,2"
    jobs, notes = read(text)
    assert jobs == [Job(at("2027-03-04 10:00"), 3600, 2)]
    assert 'from "start" until "end"' in notes
    jobs, notes = read(text.replace("start", "other"))
    assert jobs == [Job(at("2027-03-04 09:00"), 7200, 2)]
    assert "includes its time in the queue" in notes


def test_an_end_stands_in_for_a_missing_duration_and_the_last_time_for_both(read):
    jobs, notes = read("start,duration,end,gpus\n0,10,99,1\n1,,21,1\n2,,,1\n3,100,,1")
    assert [job.duration for job in jobs] == [10, 20, 101, 100]
    assert "until the table's last time, for having no end: line 4." in notes


def test_every_row_that_is_left_out_is_counted(read):
    rows = "0,5,1", "n/a,5,1", "1,5,0", "2,5,", "3,0,1", "4,,1", "a remark", "Total,25,5"
    jobs, notes = read("\n".join(["start,duration,gpus", *rows]))
    assert len(jobs) == 1
    assert sorted(re.findall("Left out (.*)", notes)) == [
        "as a remark: line 8.",
        "as never started: line 3.",
        "as totals: line 9.",
        "for having no duration: line 7.",
        "for holding no GPU: 2 rows, the first on line 4.",
        "for lasting no time: line 6.",
    ]


def test_totals_are_told_from_a_job_by_their_label_and_lack_of_a_date(read):
    assert len(read("name,start,duration,gpus\na,1,5,1\nb,2,5,1\nTotal,3,10,2")[0]) == 2
    assert len(read("name,start,duration,gpus\ntotal,2027-03-04 10:00,5,1")[0]) == 1


def test_a_long_quiet_time_is_noted(read):
    _, notes = read(TEXT + "2027-06-14 13:05:00,1,1,1,red")
    assert "No job runs for 91 days before the one on line 4." in notes


def test_where_takes_any_value_of_a_column_and_needs_every_column(read):
    either = ("Cluster", "red"), ("cluster", "blue")
    assert read(TEXT, where=either)[0] == JOBS
    jobs, notes = read(TEXT + "soon,x,y,z,green", where=(*either, ("num_gpus", "8")))
    assert jobs == JOBS[1:]
    assert "Left out by --where: 2 rows" in notes


def test_alibabas_pods_hold_whole_gpus_from_when_they_were_scheduled(read):
    jobs, notes = read(
        "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,qos,pod_phase,"
        "creation_time,deletion_time,scheduled_time\n"
        "a,12000,16384,2,1000,,LS,Running,0,9000,0\n"
        "b,6000,1024,1,460,V100M16|T4,LS,Running,100,700,200\n"
        "c,6000,1024,1,1000,,BE,Pending,300,800,\n"
        "d,6000,1024,0,0,,BE,Running,300,800,300\n"
    )
    zero = at("2024-01-01")
    assert jobs == [
        Job(zero, 9000, 2, "", 12000, 16 << 30),
        Job(zero + 200, 500, 1, "", 6000, 1 << 30),
    ]
    assert "A part of a GPU counts as a whole one: line 3." in notes
    assert "never started: line 4." in notes


SACCT = """\
JobID|JobName|Submit|Start|End|Elapsed|State|AllocTRES
12|"bert|2027-03-04T09:00:00|2027-03-04T10:00:00|2027-03-05T12:03:04|1-02:03:04|COMPLETED|{four}
12.batch|batch|2027-03-04T10:00:00|2027-03-04T10:00:00|2027-03-05T12:03:04|1-02:03:04|COMPLETED|{four}
13_1|a|b||c|2027-03-04T09:00:00|2027-03-04T11:00:00|2027-03-04T11:10:00|00:10:00|FAILED|gres/gpu=1
13_1.0|python|2027-03-04T11:00:01|2027-03-04T11:00:01|2027-03-04T11:10:00|00:09:59|FAILED|gres/gpu=1
13_[2-9]|a|b|2027-03-04T09:00:00|Unknown|Unknown|00:00:00|PENDING|
14|gone|2027-03-04T09:00:00|None|2027-03-04T09:30:00|00:00:00|CANCELLED by 1000|
15+0|live|2027-03-04T09:00:00|2027-03-04T12:00:00|Unknown|05:30|RUNNING|gres/gpu=2
16|cpu|2027-03-04T09:00:00|2027-03-04T12:00:00|2027-03-04T12:10:00|00:10:00|COMPLETED|cpu=8,node=1
""".format(four="billing=8,cpu=8,gres/gpu:a100=4,gres/gpu=4,mem=64G,node=1")


@pytest.mark.parametrize("ending", ["\n", "|\n"], ids=["parsable2", "parsable"])
def test_sacct_gives_each_allocation_once(read, ending):
    jobs, notes = read(SACCT.replace("\n", ending))
    assert jobs == [
        Job(at("2027-03-04 10:00"), 93784, 4),
        Job(at("2027-03-04 11:00"), 600, 1),
        Job(at("2027-03-04 12:00"), 330, 2),
    ]
    assert "steps of a job: 2 rows" in notes
    assert "never started: 2 rows" in notes


def test_joined_reports_of_sacct_repeat_no_job_but_keep_one_that_was_requeued(read):
    again = SACCT.replace("2027-03-04T11:00:00", "2027-03-04T14:00:00")
    jobs, notes = read(SACCT + again)
    assert [job.gpus for job in jobs] == [4, 1, 2, 1]
    assert "repeats of a job" in notes


@pytest.mark.parametrize(
    ("header", "cells", "gpus"),
    [
        ("AllocTRES", "gres/gpu=3,gres/gpu:a100=2,gres/gpu:t4=1", 3),
        ("AllocTRES", "gres/gpu:a100=2,gres/gpu:1g.5gb=1", 3),
        ("AllocTRES", "gres/gpumem=80G,gres/gpuutil=97,gres/gpu=1", 1),
        ("ReqTRES", "cpu=2,gres/gpu=2", 2),
        ("ReqTRES|AllocTRES", "gres/gpu=2|gres/gpu=8", 8),
        ("AllocGRES", "gpu:tesla:2,mic:1", 2),
        ("AllocGRES", "7696487:4", 4),
        ("AllocGRES|AllocTRES", "gpu:2|cpu=4", 2),
    ],
)
def test_sacct_lists_gpus_in_several_ways(read, header, cells, gpus):
    (job,), notes = read(f"Start|ElapsedRaw|{header}\n2027-03-04T10:00:00|90|{cells}")
    assert (job.duration, job.gpus) == (90, gpus)
    assert "With no JobID" in notes


def changed(old, new):
    return TEXT.replace(old, new, 1)


REFUSED = {
    "is empty": " \n",
    "has no rows below its header": "start,end,gpus\n",
    "compressed with gzip": gzip.compress(TEXT.encode()),
    "is a workbook": b"PK\x03\x04\x14\0",
    'line 1: no column says when.* among "when", "duration".*--start-column': changed(
        "timestamp", "when"
    ),
    "line 2: no column says how many.*--gpus-column": "Title\nstart,end,GPU hours\n",
    "--duration-column or --end-column": changed("duration", "length"),
    'line 1: columns 2 and 4 are both called "duration"': changed("gpu_time", "Duration"),
    "line 2: has 6 cells, and the header has 5": changed("5400.0", "5400,0"),
    "line 3: has 3 cells": TEXT.removesuffix(",66.5,blue\n"),
    "line 2: a quote is not closed": changed("red", '"red'),
    'line 3: column "duration": "NaN" is not a duration': changed("66.5", "NaN"),
    'line 3: column "duration": "-1" is negative': changed("66.5", "-1"),
    '"1e999" is too large': changed("66.5", "1e999"),
    '"1e9" is longer than 3 years': changed("66.5", "1e9"),
    'line 2: column "num_gpus": "count" is not': changed("cluster\n", "cluster\n,h,count,,\n"),
    r'"0.04" is under a second, as most are.*\(hours\)': lasting("0.04", "0.5", "2"),
    '"1:30" may be "1:30:00" or "0:1:30"': lasting("1:30"),
    'line 3: .*"1.234" may have thousands.*--decimal-mark': lasting("5", "1.234"),
    '"2,5" is not a number with a decimal point': lasting("1.5", "2,5"),
    r'column "num_gpus": "\\u001b\[2J" is not a number': changed(",8,", ",\x1b[2J,"),
    '"1e6" is more than 100,000': changed(",8,", ",1e6,"),
    'line 3: .*"3/4/2027" may have its day.*--date-order': starting("3/3/2027", "3/4/2027"),
    'line 3: .*another order than "13/4/2027" on line 2': starting("13/4/2027", "4/14/2027"),
    '"2027/13/04 10:00" is not a date': starting("2027/13/04 10:00"),
    '"4 March 10:00" is not a date': starting("4 March 10:00"),
    '"10:00" is not a date': starting("10:00"),
    "is in the zone CST: give a --timezone": starting("4 March 2027 10:00 CST"),
    'line 2: .*"1970-01-01" is not between the years': starting("1970-01-01", "2027-03-04"),
    'line 2: .*"0" is not between the years': starting(0, *range(1804165500, 1804165505)),
    '"1.8E.12" has lost its last digits': starting("1.8E+12"),
    "may be a spreadsheet's day or a count of seconds": starting(46450, 46451),
    "line 4: no job runs for 16,426 days before this": TEXT + "2072-03-04 10:00,1,1,1,red",
    "line 4: no job runs for 7,304 days after this": TEXT + "2007-03-04 10:00,1,1,1,red",
    "span more than 10 years": starting(*(f"{year}-03-04" for year in range(2001, 2013))).replace(
        ";60;", ";200000;"
    ),
    'line 2: column "end": "4" is before the start, "5"': "start,end,gpus\n5,4,1",
    "more than 3 years after the start": "start,end,gpus\n2027-03-04,2099-12-31,1",
    "no job is left.*no GPU: line 2.*AccountingStorageTRES": "Start|End|AllocTRES\n1|2|cpu=1",
    "has no whole number of GPUs": "Start|End|AllocTRES\n1|2|gres/gpu=x",
    "says when a job started.*run sacct --allusers": "JobID|JobName|Partition|State|ExitCode\n",
    "run sacct .*--parsable2": "JobID      Start        Elapsed  AllocTRES\n------ ---\n",
    'line 2: one of "JobName", "Comment" holds': "JobName|Start|End|Comment|AllocTRES\na|1|2|3|c|",
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_fault_is_one_line_with_the_file_and_the_cause(read, cause):
    with pytest.raises(UserError, match=f"jobs.csv: .*{cause}") as raised:
        read(REFUSED[cause])
    assert str(raised.value).isprintable()


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ({"where": (("cluster", "Red"),)}, 'no row has "Red" in .* which holds "red", "blue"'),
        ({"where": (("team", "a"),)}, r'no column is called "team" \(--where\) among "timestamp"'),
        ({"gpus_column": "cards"}, r'no column is called "cards" \(--gpus-column\)'),
        ({"duration_column": "a", "end_column": "b"}, "not both"),
    ],
)
def test_a_flag_that_does_not_fit_the_table_is_refused(read, layout, cause):
    with pytest.raises(UserError, match=cause):
        read(TEXT, **layout)


def test_a_flag_chooses_between_names_that_differ_only_in_case(read):
    assert read(changed("gpu_time", "Duration"), duration_column="duration")[0] == JOBS


def test_a_date_is_never_turned_round_against_the_flag(read):
    with pytest.raises(UserError, match="is not a date in the order mdy"):
        read(starting("13/4/2027"), date_order="mdy")


def test_the_limit_is_on_the_rows_that_are_read(read, monkeypatch):
    monkeypatch.setattr(table, "MAX_ROWS", 1)
    assert read(TEXT, where=(("cluster", "red"),))[0] == JOBS[1:]
    with pytest.raises(UserError, match="has more than 1 rows"):
        read(TEXT)
