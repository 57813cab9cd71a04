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
