import pytest

from gpupoold.engines.sglang_flags import SGLANG_FLAGS
from gpupoold.engines.vllm_flags import VLLM_FLAGS
from tests.engines.command_lines import ACCEPTED, REJECTED


@pytest.mark.parametrize(("args", "meant"), ACCEPTED)
def test_every_spelling_is_read_as_vllm_reads_it(args, meant):
    parsed = VLLM_FLAGS.parser.parse(args)
    assert {flag: parsed.value(flag) for flag in parsed.flags if parsed.is_on(flag)} == meant
    assert not (parsed.unknown or parsed.strays)


@pytest.mark.parametrize("args", REJECTED)
def test_what_vllm_rejects_is_taken_for_no_reserved_flag(args):
    parsed = VLLM_FLAGS.parser.parse(args)
    assert parsed.unknown or parsed.strays
    assert parsed.flags.keys().isdisjoint([*VLLM_FLAGS.reserved_flags, "--gpu-memory-utilization"])


def test_sglang_takes_aliases_and_abbreviations_but_no_underscores():
    args = ["--tp", "2", "--data-parallel-size=3", "--mem-frac=0.5", "--api_key=a"]
    assert SGLANG_FLAGS.flags_in(args) == {
        "--tp-size": "2",
        "--dp-size": "3",
        "--mem-fraction-static": "0.5",
        "--api_key": "a",
    }


@pytest.mark.parametrize("flags", [VLLM_FLAGS, SGLANG_FLAGS], ids=["vllm", "sglang"])
def test_each_rule_names_a_flag_by_the_spelling_that_the_parser_gives(flags):
    named = {
        *(flags.model_flag, flags.served_name_flag, flags.port_flag, flags.tensor_parallel_flag),
        *(flags.memory_fraction_flag, flags.adapters.flag, flags.adapters.enabling_flag),
        *(*flags.always, *flags.for_object_store, *flags.memory_overrides, *flags.gauge_removers),
        *(*flags.reserved_flags, *flags.doubtful_flags, *flags.local_sizes),
        *(*flags.other_parallel_flags, *flags.other_parallel_flags.values()),
    } - {""}
    assert named <= {each.flag for each in flags.parser.spellings.values()}
    assert flags.harmless.keys() <= {*named, *flags.reserved_env}
