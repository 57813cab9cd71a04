import json
import math
import re
from html.parser import HTMLParser
from typing import get_args

import pytest
import yaml
from rich.cells import cell_len

from gpupoold.reports.records import GPUHours, Hour, Unlent, Use, Waits
from gpupoold.reports.render import render
from gpupoold.reports.tables import CAUSES
from tests.support.results import MONDAY, outcome, report, simulation, suggestion, timeline

HOSTILE = '</pre></title><img src=x onerror="alert(1)">[red]{{ 7 }}\x1b[2J\r\n\u202e\udcff'
NO_WAITS = Waits(0, math.nan, math.nan, None)


class Page(HTMLParser):
    def __init__(self, result):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(render(result, "html"))
        self.text = " ".join(" ".join(self.texts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.lasttag != "style":
            self.texts.append(data)


def words(result, form="text"):
    return Page(result).text if form == "html" else " ".join(render(result, form).split())


def facts(result):
    return json.loads(render(result, "json"), parse_constant=pytest.fail)


def flat(tenant, total=8):
    """A run in which nothing was lent."""
    return {
        "gpu_hours": GPUHours(total * 168, tenant * 168, (total - tenant) * 168, 0, 0),
        "reclaims": 0,
        "added_wait": NO_WAITS,
        "timeline": [Hour(MONDAY + n * 3600, total, tenant, 0, 0) for n in range(168)],
    }


def named(name):
    run = outcome(name, warnings=[name])
    advice = suggestion(spec={"schedule": {name: name}}, reasons=[name], verdict=name, outcome=run)
    uses = [Use(name, 1, 1, 1, 1)]
    return [
        simulation(run, outcome(), source=name, notes=[name], suggestion=advice),
        report(source=name, notes=[name], models=uses, teams=uses),
    ]


def test_both_commands_have_the_same_figures_at_the_top_of_their_json():
    expected = {
        "start": "2027-03-01T00:00:00Z",
        "end": "2027-03-08T00:00:00Z",
        "gpuHours": {"total": 10752, "tenant": 5376, "idle": 5376, "lent": 4032, "serving": 3628.8},
        "worth": 9072,
        "reclaimsPerDay": 12,
    }
    for found in facts(simulation()), facts(report()):
        assert {key: found[key] for key in expected} == expected
        assert found["addedWait"]["p99Seconds"] == 9
        assert len(found["timeline"]) == 168
        assert found["timeline"][1] == {
            "start": "2027-03-01T01:00:00Z",
            "total": 64,
            "tenant": 13.454,
            "lent": 37.909,
            "serving": 34.118,
        }
        assert (found["week"]["idle"]["sun"][12], found["week"]["lent"]["sun"][12]) == (12.8, 9.6)


def test_json_has_every_run_and_only_one_timeline():
    result = simulation(outcome("a"), outcome("b", reclaims=7), suggestion=suggestion())
    found = facts(result)
    assert [(run["name"], run["reclaimsPerDay"]) for run in found["runs"]] == [("a", 12), ("b", 1)]
    assert found["runs"][0].items() <= found.items()
    assert found["unlentGpuHours"] == dict.fromkeys(CAUSES, 0) | {"closed": 1000, "cooldown": 344}
    assert found["suggestion"]["spec"] == result.suggestion.spec
    assert found["suggestion"]["run"]["reclaims"] == 14
    assert render(result, "json").count('"timeline"') == 1


def test_what_is_not_known_is_null():
    found = facts(report(added_wait=NO_WAITS, gpu_hour_price=None, timeline=timeline(1)))
    assert [*found["addedWait"].values()] == [0, None, None, None]
    assert found["worth"] is found["models"][0]["worth"] is found["week"]["idle"]["tue"][0] is None
    assert facts(report(gpu_hour_price=0))["worth"] == 0


@pytest.mark.parametrize(
    ("result", "answer"),
    [
        (
            simulation(),
            "Lending would have served models for 3,629 GPU-hours, 67.5% of the idle time, "
            "worth 9,072 at 2.50 a GPU-hour.",
        ),
        (
            report(gpu_hour_price=None),
            "Lending served models for 3,629 GPU-hours, 67.5% of the idle time.",
        ),
        (
            simulation(outcome("a", **flat(6)), outcome("b")),
            "With a, lending would have served no model, out of 336 idle GPU-hours. "
            "The most, 3,629 GPU-hours, would have come from b.",
        ),
        (simulation(outcome(**flat(8), unlent={})), "No GPU was idle, so there was nothing"),
        (report(**flat(0, total=0)), "No GPU was idle"),
        (report(**flat(0, total=0) | {"timeline": []}), "Nothing was measured in this period."),
        (simulation(outcome(**flat(8) | {"timeline": []}), end=MONDAY), "No GPU was idle"),
    ],
)
def test_every_kind_of_result_leads_with_its_answer(result, answer):
    assert words(result).startswith(answer)
    assert answer in words(result, "html")
    assert facts(result)["gpuHours"]["idle"] >= 0
    for form in "text", "html":
        assert not re.search(r"\b(nan|inf)\b", render(result, form))


@pytest.mark.parametrize("form", ["text", "html"])
def test_runs_are_side_by_side_with_only_the_causes_that_they_met(form):
    text = words(simulation(outcome("a"), outcome("b", reclaims=7), suggestion=suggestion()), form)
    assert "a b suggested" in text
    assert "Reclaims a day 12 1 2 " in text
    assert (
        "The pool was closed or closing 1,000 1,000 900 "
        "In the cooldown after a tenant 344 344 0 Held in reserve 0 0 444"
    ) in text
    assert "cap" not in text
    assert "reserve" not in words(simulation(), form)


def test_every_cause_has_words():
    assert CAUSES.keys() == {*get_args(Unlent)}


@pytest.mark.parametrize("name", ["pool.yaml", "clusters/frankfurt/" * 6 + "pool.yaml"])
def test_two_runs_and_a_suggestion_fit_80_columns(name):
    large = GPUHours(*(millions * 1e6 for millions in (999, 400, 599, 500, 450)))
    run = outcome(name, gpu_hours=large, unlent=dict.fromkeys(CAUSES, 1e7))
    uses = [Use(name, 4e8, 10**12, 10**15, 10**14), Use("日本語" * 9, 1, 1, 1, 1)]
    for result in simulation(run, run, suggestion=suggestion()), report(models=uses):
        text = render(result, "text")
        assert max(map(cell_len, text.splitlines())) <= 80
        assert name in "".join(text.split())


def test_the_suggestion_can_be_pasted_from_either_form():
    result = simulation(suggestion=suggestion())
    text = re.search("^spec:.*?\n\n", render(result, "text"), re.S | re.M)[0]
    assert yaml.safe_load(text) == {"spec": result.suggestion.spec}
    assert '"07:00"' in text and "&" not in text
    assert text.strip() in [each.strip() for each in Page(result).texts]


@pytest.mark.parametrize("form", ["text", "html"])
def test_a_suggestion_that_did_no_better_is_not_called_one(form):
    text = words(simulation(suggestion=suggestion(confirmed=False, verdict="It lent less.")), form)
    assert "It lent less." in text and "GPUs are idle at night" in text
    assert "Suggested settings" not in text


def test_text_ends_with_notes_and_each_warning_once():
    runs = outcome("a", warnings=["both"]), outcome("b", warnings=["both", "one"])
    advice = suggestion(outcome=outcome("suggested", warnings=["both", "new"]))
    text = render(simulation(*runs, notes=["Mind this."], suggestion=advice), "text")
    assert text.endswith(
        "\nnote: Mind this.\nwarning: both\nwarning: b: one\nwarning: suggested: new"
    )


def test_of_500_models_the_largest_are_shown_and_the_rest_added_up():
    result = report(models=[Use(f"m{n}", n, 2, 0, 0) for n in range(500)], gpu_hour_price=None)
    for form in "text", "html":
        assert "m476 476 2 0 0 and 476 more 113,050 952 0 0" in words(result, form)
    assert " m1 " not in words(result)
    assert " m1 " in words(result, "html")
    assert len(facts(result)["models"]) == 500


def test_the_page_has_all_of_ten_runs():
    text = words(simulation(*(outcome(f"p{n}", reclaims=7 * n) for n in range(10))), "html")
    rows = re.findall(r"Reclaims a day ([\d ]+) Tenants delayed", text)
    assert " ".join(rows) == "0 1 2 3 4 5 6 7 8 9"
    assert all(f"Charts for p{n} " in text for n in range(1, 10))


def test_the_page_says_how_it_was_made():
    text = words(simulation(), "html")
    assert "simulated, not measured" in text and "5 min to start, and 7 s to drain" in text
    assert "measured, not simulated" in words(report(), "html")


def test_the_map_is_in_the_zone_of_the_result():
    hours = [Hour(MONDAY, 8, 1, 5, 5)]
    text = words(report(timeline=hours, timezone="America/New_York"), "html")
    assert re.findall(r"(\d\d:00)(?: \u2013){6} (\d)", text) == [("19:00", "7"), ("19:00", "5")]


@pytest.mark.parametrize(("hostile", "plain"), [*zip(named(HOSTILE), named("x"), strict=True)])
def test_names_stay_text(hostile, plain):
    for form in "text", "html", "json":
        assert render(hostile, form).replace("\n", "").isprintable()
    for form in "text", "html":
        assert 'onerror="alert(1)">[red]{{ 7 }}' in words(hostile, form)
    assert Page(hostile).tags == Page(plain).tags
    assert facts(hostile)["source"] == HOSTILE


@pytest.mark.parametrize("result", named("x"))
def test_the_page_runs_nothing_and_fetches_nothing(result):
    tags = Page(result).tags
    [policy] = [found["content"] for _, found in tags if "http-equiv" in found]
    assert policy.startswith("default-src 'none';") and "script" not in policy
    assert not [tag for tag, found in tags if tag == "script" or {"src", "href"} & found.keys()]
    assert not re.search(r"@import|url\((?!#)", render(result, "html"))
