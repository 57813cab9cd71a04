import click
from click.testing import CliRunner

from gpupoold.cli.table_options import flags
from gpupoold.history.layout import Layout


def invoke(*arguments, **variables):
    got = {}

    @click.command()
    @click.option("--before", default="a")
    @flags
    @click.option("--after", default="b")
    def command(**given):
        got.update(given)

    return CliRunner().invoke(command, arguments, env=variables), got


def test_the_flags_reach_the_command_as_one_layout_beside_its_own():
    assert invoke()[1] == {"before": "a", "after": "b", "layout": Layout()}
    arguments = "--where=a = b=c", "--where=d=", "--date-order=DMY", "--start-column=Von"
    _, got = invoke(*arguments, GPUPOOLD_DECIMAL_MARK="comma")
    assert got["layout"] == Layout(
        start_column="Von", where=(("a", "b=c"), ("d", "")), date_order="dmy", decimal_mark="comma"
    )


def test_where_needs_a_column_and_a_value():
    result, _ = invoke("--where", "red")
    assert result.exit_code == 2
    assert "must be COLUMN=VALUE" in result.stderr
