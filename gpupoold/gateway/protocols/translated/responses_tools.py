"""The tools of the Responses API, each as one of chat's functions."""

import attrs

from gpupoold.api import Json
from gpupoold.gateway.protocols.translated.fields import Fields
from gpupoold.gateway.protocols.translated.protocol import NO_BUILT_IN_TOOLS

MAX_TOOLS = 2048
_MAX_NAME = 256
_ANY_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


@attrs.frozen
class Tool:
    name: str
    namespace: str | None = None
    custom: bool = False  # it takes text, which its function has as the argument `input`

    @classmethod
    def named_in(cls, item: Fields) -> "Tool":
        return cls(item.required("name"), item.get("namespace", str))

    @property
    def function(self) -> str:
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


def read_tools(body: Fields) -> tuple[Json, dict[str, Tool]]:
    """Chat's fields, and the tool that each function stands for."""
    tools: dict[str, Tool] = {}
    functions: list[Json] = []
    for entry in body.each("tools"):
        group = entry if entry.required("type") == "namespace" else None
        for each in entry.each("tools") if group else [entry]:
            tool, function = _function(each, group)
            if len(tool.function) > _MAX_NAME:
                raise each.invalid("name", f"is longer than {_MAX_NAME} characters")
            if tools.setdefault(tool.function, tool) != tool:
                raise each.invalid("name", "is that of another tool")
            functions.append({"type": "function", "function": function})
            if len(functions) > MAX_TOOLS:
                raise body.invalid("tools", f"has more than {MAX_TOOLS} tools")
    choice, allowed = _choice(body)
    if allowed is not None:
        functions = [each for each in functions if each["function"]["name"] in allowed]
    if functions:
        chat = {"tools": functions, "tool_choice": choice}
        return chat | body.present("parallel_tool_calls"), tools
    if choice not in ("auto", "none"):
        raise body.invalid("tool_choice", "asks for a tool, and there are no tools")
    return {}, tools


def _function(entry: Fields, group: Fields | None) -> tuple[Tool, Json]:
    if (kind := entry.required("type")) not in ("function", "custom"):
        raise entry.unsupported("type", NO_BUILT_IN_TOOLS)
    namespace = group.required("name") if group else None
    tool = Tool(entry.required("name"), namespace, custom=kind == "custom")
    notes = [entry.get("description", str)]
    if group and entry.values is group.values["tools"][0]:  # once for the namespace
        notes.insert(0, group.get("description", str))
    if grammar := entry.object("format").get("definition", str):
        notes.append(f"The input must follow this grammar:\n{grammar}")
    function = {"name": tool.function, "description": "\n".join(filter(None, notes))}
    if tool.custom:
        return tool, {**function, "parameters": _ANY_TEXT}
    return tool, function | entry.present("parameters", "strict")


def _choice(body: Fields) -> tuple[str | Json, set[str] | None]:
    """Chat's `tool_choice`, and the functions that it is limited to."""
    if not isinstance(body.values.get("tool_choice"), dict):
        return body.one_of("tool_choice", "auto", "none", "required", default="auto"), None
    choice = body.object("tool_choice")
    match choice.required("type"):
        case "function" | "custom":
            return {"type": "function", "function": {"name": Tool.named_in(choice).function}}, None
        case "allowed_tools":
            allowed = {Tool.named_in(each).function for each in choice.each("tools")}
            return choice.one_of("mode", "auto", "required"), allowed
    raise choice.unsupported("type", NO_BUILT_IN_TOOLS)
