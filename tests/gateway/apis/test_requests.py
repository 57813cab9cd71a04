"""What an engine is asked for, and what is refused."""

import email
import json

import pytest

from gpupoold.gateway.errors import RequestError
from gpupoold.gateway.protocols.routes import PROTOCOLS

APIS = {protocol.path.removeprefix("/v1/"): protocol for protocol in PROTOCOLS}
URL, PNG = "https://images.invalid/a.png", "data:image/png;base64,AA=="
SCHEMA = {"type": "object"}
HI = {"role": "user", "content": "Hi"}
BASES = {"messages": {"max_tokens": 9, "messages": [HI]}, "responses": {"input": "Hi"}}
BASES["messages/count_tokens"] = {"messages": [HI]}
CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}


def parse(api, fields, **options):
    body = {"model": "m", **BASES.get(api, {}), **fields}
    return APIS[api].parse(json.dumps(body).encode(), **options)


def sent(api, fields):
    return json.loads(b"".join(parse(api, fields).body.pieces({})))


def said(role, *content, **more):
    is_text = len(content) == 1 and isinstance(content[0], str)
    return {"role": role, "content": content[0] if is_text else [*content], **more}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def picture(url):
    return {"type": "image_url", "image_url": {"url": url}}


def call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def function(name, description="", **more):
    return {"type": "function", "function": {"name": name, "description": description, **more}}


def test_an_agents_messages_become_a_conversation_that_any_template_takes():
    image = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": "AA=="},
    }
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Dry"}}
    messages = [
        HI,
        said("user", document),
        said(
            "assistant",
            {"type": "thinking", "thinking": "Hm", "signature": "s"},
            {"type": "redacted_thinking", "data": "x"},
            text("Looking"),
            {"type": "tool_use", "id": "a", "name": "fetch", "input": {"url": URL}},
            {"type": "tool_use", "id": "b", "name": "look", "input": {}},
        ),
        said(
            "user",
            {"type": "tool_result", "tool_use_id": "a", "content": [text("Here"), image]},
            text("Go on"),
            {"type": "tool_result", "tool_use_id": "b", "content": "Gone", "is_error": True},
        ),
        said("system", "Hurry"),
    ]
    system = [text("x-anthropic-billing-header: cch=1;"), text("Be brief"), text("Be kind")]
    calls = [call("a", "fetch", f'{{"url":"{URL}"}}'), call("b", "look", "{}")]
    assert sent("messages", {"system": system, "messages": messages})["messages"] == [
        said("system", "Be brief\nBe kind"),
        said("user", "Hi\nNotes\nDry"),
        said("assistant", "Looking", reasoning="Hm", reasoning_content="Hm", tool_calls=calls),
        said("tool", "Here", tool_call_id="a"),
        said("tool", "Error:\nGone", tool_call_id="b"),
        said("user", picture(PNG), text("Go on"), text("Hurry")),
    ]


def test_a_system_message_keeps_to_its_own_settings():
    once = {"clear_at": "next_user_message"}
    failed = {"type": "tool_result", "tool_use_id": "a", "content": "Gone", "status": "failed"}
    messages = [
        HI,
        said("system", "Old", **once),
        {"role": "system", "output_config": {"effort": "low"}},
        said("user", failed),
        said("system", "New", **once),
    ]
    chat = sent("messages", {"messages": messages, "output_config": {"effort": "high"}})
    result = said("tool", "Error:\nGone", tool_call_id="a")
    assert chat["messages"] == [HI, result, said("user", "New")]
    assert chat["reasoning_effort"] == "low"


def test_an_agents_items_become_a_conversation_that_any_template_takes():
    items = [
        said("developer", text("Be kind", "input_text")),
        HI,
        {"type": "reasoning", "summary": [text("Hm", "summary_text")], "encrypted_content": "x"},
        said("assistant", text("Looking", "output_text"), type="message", status="completed"),
        {"type": "function_call", "call_id": "a", "namespace": "n", "name": "f", "arguments": ""},
        {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": "+1"},
        {
            "type": "function_call_output",
            "call_id": "a",
            "output": [{"type": "input_image", "image_url": PNG, "detail": "auto"}],
        },
        {"type": "custom_tool_call_output", "call_id": "b", "output": "Done"},
    ]
    calls = [call("a", "n__f", "{}"), call("b", "patch", '{"input":"+1"}')]
    assert sent("responses", {"instructions": "Be brief", "input": items})["messages"] == [
        said("system", "Be brief\nBe kind"),
        HI,
        said("assistant", "Looking", reasoning="Hm", reasoning_content="Hm", tool_calls=calls),
        said("tool", "", tool_call_id="a"),
        said("tool", "Done", tool_call_id="b"),
        said("user", picture(PNG)),
    ]


TOOL = {"name": "f", "input_schema": SCHEMA}
F, G = ({"type": "function", "name": name, "parameters": SCHEMA} for name in "fg")
AS_CHAT = {"tools": [function("f", parameters=SCHEMA)]}
NAMED = {"type": "function", "function": {"name": "f"}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}


@pytest.mark.parametrize(
    ("api", "fields", "chat"),
    [
        ("messages", {"metadata": {"user_id": "a"}, "cache_control": {}}, {}),
        ("messages", {"top_k": 3, "seed": 1}, {"top_k": 3, "seed": 1}),
        ("messages", {"stop_sequences": ["x"]}, {"stop": ["x"]}),
        ("messages", {"messages": [HI, said("assistant", "")]}, {}),
        (
            "messages",
            {"messages": [HI, said("assistant", "{")]},
            {"messages": [HI, said("assistant", "{")], **CONTINUE},
        ),
        (
            "messages",
            {"tools": [TOOL], "tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
            {**AS_CHAT, "tool_choice": "required", "parallel_tool_calls": False},
        ),
        (
            "messages",
            {"tools": [TOOL], "tool_choice": {"type": "tool", "name": "f"}},
            {**AS_CHAT, "tool_choice": NAMED, "parallel_tool_calls": True},
        ),
        (
            "messages",
            {"thinking": {"type": "disabled"}},
            {"chat_template_kwargs": {"enable_thinking": False}},
        ),
        (
            "messages",
            {"thinking": {"type": "enabled", "budget_tokens": 4}},
            {"chat_template_kwargs": {"enable_thinking": True}, "thinking_token_budget": 4},
        ),
        (
            "messages",
            {"thinking": {"type": "enabled", "budget_tokens": 8}},
            {"chat_template_kwargs": {"enable_thinking": True}},
        ),
        (
            "messages",
            {
                "output_config": {
                    "effort": "low",
                    "format": {"type": "json_schema", "schema": SCHEMA},
                }
            },
            {"reasoning_effort": "low", "response_format": FORMAT},
        ),
        ("messages/count_tokens", {"tools": [TOOL], "tool_choice": {"type": "any"}}, AS_CHAT),
        ("responses", {"store": True, "background": False, "previous_response_id": None}, {}),
        ("responses", {"tools": [], "tool_choice": "auto", "parallel_tool_calls": False}, {}),
        ("responses", {"prompt_cache_key": "k"}, {"prompt_cache_key": "k"}),
        (
            "responses",
            {"max_output_tokens": 5, "reasoning": {"effort": "low", "summary": "auto"}},
            {"max_completion_tokens": 5, "reasoning_effort": "low"},
        ),
        (
            "responses",
            {"text": {"format": {"type": "json_schema", "name": "answer", "schema": SCHEMA}}},
            {"response_format": FORMAT},
        ),
        (
            "responses",
            {"tools": [F], "tool_choice": {"type": "function", "name": "f"}},
            {**AS_CHAT, "tool_choice": NAMED},
        ),
        (
            "responses",
            {
                "tools": [F, G],
                "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [F]},
            },
            {**AS_CHAT, "tool_choice": "required"},
        ),
        (
            "responses",
            {"tools": [{"type": "namespace", "name": "n", "description": "Both", "tools": [F, G]}]},
            {
                "tools": [
                    function("n__f", "Both", parameters=SCHEMA),
                    function("n__g", parameters=SCHEMA),
                ],
                "tool_choice": "auto",
            },
        ),
    ],
)
def test_each_field_becomes_chats(api, fields, chat):
    limit = {"max_tokens": 9} if api == "messages" else {}
    assert sent(api, fields) == {"model": "m", "messages": [HI], **limit, **chat}


@pytest.mark.parametrize(
    ("api", "system", "turns"),
    [("messages", "system", "messages"), ("responses", "instructions", "input")],
)
def test_each_turn_of_a_conversation_is_routed_as_chats_first_is(api, system, turns):
    rules, first, other = "Be brief. " * 50, said("user", "Why? " * 9), said("user", "How? " * 9)
    later = [first, said("assistant", "Because."), other]
    chat = parse("chat/completions", {"messages": [said("system", rules), first]})
    keys = [
        parse(api, {system: rules, turns: each}).prefix[0] for each in ([first], later, [other])
    ]
    assert chat.prefix[0] == keys[0] == keys[1] != keys[2]
    named = [parse(api, {turns: [each], "prompt_cache_key": "a"}) for each in (first, other)]
    assert named[0].prefix[0] == named[1].prefix[0]


def block(**fields):
    return {"messages": [said("user", fields)]}


@pytest.mark.parametrize(
    ("api", "fields", "start"),
    [
        ("messages", {"max_tokens": None}, "max_tokens is required"),
        ("messages", {"messages": []}, "messages must not be empty"),
        ("messages", {"messages": [HI, 7]}, "messages[1] must be an object"),
        ("messages", {"messages": [said("tool", "x")]}, "messages[0].role must be one of"),
        ("messages", block(type="text", text=7), "messages[0].content[0].text must be a string"),
        ("messages", block(type="server_tool_use"), "messages[0].content[0].type cannot be"),
        (
            "messages",
            block(type="document", source={"type": "base64"}),
            "messages[0].content[0].source.type cannot be 'base64': the engine reads no PDF",
        ),
        (
            "messages",
            block(type="document", citations={"enabled": True}),
            "messages[0].content[0].citations.enabled is not supported",
        ),
        ("messages", {"tools": [{"type": "web_search_20250305"}]}, "tools[0].type cannot be"),
        ("messages", {"tool_choice": {"type": "any"}}, "tool_choice asks for a tool"),
        ("messages", {"mcp_servers": [{}]}, "mcp_servers is not supported"),
        (
            "messages",
            {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}},
            "context_management.edits[0].type cannot be",
        ),
        ("messages", {"messages": [HI, said("user")]}, "messages[1].content is required"),
        (
            "messages",
            block(type="tool_result", tool_use_id="a", status="running"),
            "messages[0].content[0].status must be one of",
        ),
        (
            "messages",
            {"output_config": {"task_budget": {"total": 9}}},
            "output_config.task_budget is not supported",
        ),
        (
            "responses",
            {"prompt_cache_options": {"prewarm": True}},
            "prompt_cache_options.prewarm is not supported",
        ),
        ("messages", {"n": 2}, "n must be 1"),
        ("responses", {"input": []}, "input must be a string, or a list"),
        ("responses", {"input": [HI] * 100_001}, "input takes the request past 100000"),
        ("responses", {"background": True}, "background is not supported"),
        ("responses", {"conversation": "c"}, "conversation is not supported"),
        ("responses", {"input": [{"id": "msg_1"}]}, "input[0].id cannot be looked up"),
        (
            "responses",
            {"input": [said("user", {"type": "input_file"})]},
            "input[0].content[0].type",
        ),
        ("responses", {"tools": [{"type": "web_search"}]}, "tools[0].type cannot be 'web_search'"),
        ("responses", {"tools": [F, {**F, "type": "custom"}]}, "tools[1].name is that of another"),
        ("responses", {"include": ["message.output_text.logprobs"]}, "include cannot have"),
        ("responses", {"max_output_tokens": 0}, "max_output_tokens must be at least 1"),
    ],
)
def test_a_refusal_names_the_field_and_the_reason(api, fields, start):
    with pytest.raises(RequestError) as refusal:
        parse(api, fields)
    assert (refusal.value.status, refusal.value.param) == (400, start.split()[0])
    assert refusal.value.message.startswith(start)


REMOTE = {"type": "image", "source": {"type": "url", "url": URL}}
INPUT_IMAGE = {"type": "input_image", "image_url": URL}
PARTS = {"content": [picture(URL)]}
THOUGHT = {"type": "prompt_embeds", "data": "AA==", "uuid": "u", "image_url": URL}
PAIRS = ("queries", "documents", "items", "data_1", "data_2", "text_1", "text_2")


@pytest.mark.parametrize(
    ("api", "fields", "param"),
    [
        ("messages", block(**REMOTE), "messages[0].content[0].source.url"),
        (
            "messages/count_tokens",
            block(type="tool_result", tool_use_id="a", content=[REMOTE]),
            "messages[0].content[0].content[0].source.url",
        ),
        ("responses", {"input": [said("user", INPUT_IMAGE)]}, "input[0].content[0].image_url"),
        (
            "responses",
            {"input": [{"type": "function_call_output", "call_id": "a", "output": [INPUT_IMAGE]}]},
            "input[0].output[0].image_url",
        ),
        (
            "responses",
            {"input": [said("user", {"type": "input_audio", "input_audio": {"data": URL}})]},
            "messages",
        ),
        (
            "responses",
            {"input": [said("user", {"type": "input_audio", "audio_url": URL})]},
            "input[0].content[0].audio_url",
        ),
        ("chat/completions", {"messages": [said("assistant", "", reasoning=THOUGHT)]}, "messages"),
        ("/tokenize", {"messages": [said("assistant", "", reasoning=THOUGHT)]}, "messages"),
        ("rerank", {"query": PARTS}, "query"),
        ("rerank", {"documents": [URL, [picture(URL)]]}, "documents"),
        *(("score", {name: [PARTS]}, name) for name in PAIRS),
        ("/tokenize", {"messages": [PARTS]}, "messages"),
        ("embeddings", {"input": [{"text": "A cat", "image": URL}]}, "input"),
    ],
)
def test_remote_media_is_refused_wherever_an_engine_would_fetch_it(api, fields, param):
    with pytest.raises(RequestError) as refusal:
        parse(api, fields)
    assert (refusal.value.code, refusal.value.param) == ("remote_media", param)
    assert URL.encode() in b"".join(parse(api, fields, allow_remote_media=True).body.pieces({}))


@pytest.mark.parametrize("media", [{"image": "photos/a.png"}, {"video": "/data/clip"}])
def test_sglang_cannot_be_asked_for_a_file_of_its_own(media):
    with pytest.raises(RequestError, match="remote_media"):
        parse("embeddings", {"input": [media]})


@pytest.mark.parametrize("image", [PNG, "iVBORw0K/+A=", "/9j/4AAQ"])
def test_sglang_can_be_sent_an_image(image):
    assert sent("embeddings", {"input": [{"image": image}]})["input"] == [{"image": image}]


def test_a_url_that_is_only_text_is_ranked():
    assert sent("rerank", {"query": URL, "documents": [URL, {"text": URL}]})["query"] == URL


def form(*parts, end="--b--\r\n"):
    heads = (f"--b\r\nContent-Disposition: form-data; name={part}\r\n" for part in parts)
    return ("".join(heads) + end).encode()


NAME, FILE = "model\r\n\r\nm", 'file; filename="a.wav"\r\n\r\nsound'


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (form(FILE), "model is required"),
        (form(NAME), "file must be an uploaded file"),
        (form(NAME, FILE, f"file\r\n\r\n{URL}"), "file must be an uploaded file"),
        (form(NAME, FILE, f"audio_url\r\n\r\n{URL}"), "Remote media"),
        (form(NAME, FILE, "response_format\r\n\r\nsrt"), "response_format must be one of"),
        (form(NAME, FILE, "stream\r\n\r\nyes"), "stream must be true or false"),
        (form(NAME, FILE, end=""), "its last boundary is missing"),
        (form(NAME, *[FILE] * 64), "more than 64 parts"),
        (form(NAME, "a\r\n:"), "headers of a part cannot be read"),
        (form(NAME, "a" * 5000 + FILE), "headers of a part cannot be read"),
        (form(NAME, "a\r\nA: " * 8 + "\r\n\r\n"), "headers of a part cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_form_is_refused_with_the_cause(data, message):
    with pytest.raises(RequestError, match=message):
        APIS["audio/transcriptions"].parse(data, content_type="multipart/form-data; boundary=b")


@pytest.mark.parametrize(
    "name",
    [
        "model",
        'model; filename="a"',
        '"a; name=model"',
        r'"a\"; name=\"model"',
        "a; name*=UTF-8''model",
        "a; name=model",
        "a\r\nContent-Disposition: form-data; name=model",
    ],
)
def test_the_engine_finds_no_model_in_a_form_but_the_one_that_was_checked(name):
    data = form(NAME, FILE, f"{name}\r\n\r\nother")
    api = APIS["audio/transcriptions"]
    request = api.parse(data, content_type="multipart/form-data; boundary=b")
    head = f"Content-Type: {request.content_type}\r\n\r\n".encode()
    parts = email.message_from_bytes(head + b"".join(request.body.pieces({}))).get_payload()
    named = [p for p in parts if p.get_param("name", header="Content-Disposition") == "model"]
    assert [part.get_payload() for part in named] == [request.model]


def test_json_is_not_taken_for_a_form():
    with pytest.raises(RequestError, match="must be multipart/form-data"):
        parse("audio/transcriptions", {}, content_type="application/json")
