import ast
from pathlib import Path
from string import Formatter

import gpupoold
from gpupoold.api.names import DrainReason
from gpupoold.policy.reasons import Why

SOURCE = [
    node
    for path in Path(gpupoold.__file__).parent.rglob("*.py")
    for node in ast.walk(ast.parse(path.read_text()))
]


def row(node):
    is_why = isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "Why"
    return Why[node.attr] if is_why else None


def test_every_row_is_used():
    assert set(Why) - set(map(row, SOURCE)) == set()


def test_every_drain_reason_has_a_row():
    assert {why.drain for why in Why} == {None, *DrainReason}


def test_each_use_gives_as_many_facts_as_the_sentence_takes():
    for call in (node for node in SOURCE if isinstance(node, ast.Call)):
        if (why := row(call.func)) and not any(isinstance(a, ast.Starred) for a in call.args):
            blanks = [name for _, name, *_ in Formatter().parse(why.sentence) if name is not None]
            assert len(call.args) == len(blanks), why


def test_braces_in_a_fact_stay_text():
    assert str(Why.FAILED("{0.__class__}")) == "{0.__class__}"
