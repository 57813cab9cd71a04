"""Teams' clients, for a gateway whose keys are their names."""

import openai

from tests.gateway.rig import CHAT

IN_FLIGHT = "gpupoold_gateway_team_requests_in_flight"


async def ask(rig, key, **fields):
    """The HTTP response to a chat."""
    chat = (await rig.client_with(key)).chat.completions.with_raw_response
    try:
        return (await chat.create(**{**CHAT, **fields})).http_response
    except openai.APIStatusError as error:
        return error.response


async def status(rig, key, **fields):
    return (await ask(rig, key, **fields)).status_code
