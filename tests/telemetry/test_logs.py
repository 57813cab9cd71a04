import json
import os
import subprocess
import sys

PROGRAM = """
import asyncio, sys
from gpupoold.telemetry.logs import configure_logs

async def parse(body):
    try:
        int(body)
    except ValueError as error:
        raise KeyError(body) from error

async def main():
    asyncio.create_task(parse(sys.argv[1]))
    await asyncio.sleep(0)

configure_logs("debug")
asyncio.run(main())
"""


def test_a_librarys_report_of_an_exception_tells_where_it_arose_and_quotes_nothing():
    log = subprocess.run([sys.executable, "-c", PROGRAM, "a-prompt"], capture_output=True).stderr
    line = json.loads(log)
    assert line["event"] == "Task exception was never retrieved"
    assert "in parse" in line["exception"] and line["exception"].endswith("KeyError")
    assert b"a-prompt" not in log


def test_a_librarys_message_quotes_no_text_such_as_a_header_that_it_cannot_read():
    program = (
        "from gpupoold.telemetry import logs, traces; logs.configure_logs('info')\n"
        "with traces.exporting_traces(): pass"
    )
    env = os.environ | {
        "OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1",  # there is no span to send
        "OTEL_EXPORTER_OTLP_HEADERS": "Authorization: Bearer a-token",
    }
    log = subprocess.run([sys.executable, "-c", program], capture_output=True, env=env).stderr
    assert b"Header format invalid" in log and b"a-token" not in log


def test_our_own_lines_are_json_with_their_exception_and_a_full_disk_fails_no_work():
    program = (
        "import os, structlog; from gpupoold.telemetry import logs; logs.configure_logs('info')\n"
        "log = structlog.get_logger(); log.debug('unwanted')\n"
        "try: 1 / 0\n"
        "except Exception: log.exception('failed', count=1)\n"
        "os.dup2(os.open('/dev/full', os.O_WRONLY), 2); log.warning('lost'); print('went on')"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True)
    line = json.loads(result.stderr)
    assert (line["event"], line["level"], line["count"]) == ("failed", "error", 1)
    assert "ZeroDivisionError" in line["exception"] and result.stdout == b"went on\n"
