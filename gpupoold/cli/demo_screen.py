"""What the demo looks like: its story line by line, and on a terminal a live picture below."""

import time
from collections.abc import Mapping, Sequence
from enum import Enum
from io import StringIO
from pathlib import Path
from typing import Self

import attrs
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

_SVG_WIDTH = 104
# Rich's own template would have every reader fetch a font.
_SVG = """<svg viewBox="0 0 {width} {height}" xmlns="http://www.w3.org/2000/svg"><style>
.{unique_id}-matrix {{ font-size: {char_height}px;
  font-family: Menlo, "DejaVu Sans Mono", Consolas, monospace; }}
.{unique_id}-title {{ font-size: 18px; font-family: sans-serif; }}
{styles}</style>
<defs>{lines}</defs>{chrome}
<g transform="translate({terminal_x}, {terminal_y})">{backgrounds}
<g class="{unique_id}-matrix">{matrix}</g></g></svg>
"""


class Use(Enum):
    """What a GPU is doing. Each has a letter, so that nothing depends on colour."""

    TENANT = "T", "#5fafff"
    LENT = "L", "#5fd787"
    STARTING = "s", "#87af87"
    DRAINING = "d", "#ffaf5f"
    IDLE = ".", "#808080"

    @property
    def letter(self) -> Text:
        return Text(*self.value)

    @property
    def tile(self) -> Text:
        letter, colour = self.value
        return Text(f" {letter} ", f"bold #000000 on {colour}")


@attrs.frozen
class NodeView:
    gpus: Sequence[Use]
    caption: str


@attrs.frozen
class Scene:
    nodes: Mapping[str, NodeView]
    pool: str
    answer: str  # the text so far of one stream


class Screen:
    def __init__(self, svg: Path | None) -> None:
        self._svg = svg
        self._console = Console(highlight=False)
        self.interactive = self._console.is_interactive
        self._live = Live(console=self._console, auto_refresh=False)
        self._began = time.monotonic()
        self._scene: Scene | None = None
        self._story: list[RenderableType] = []

    def __enter__(self) -> Self:
        if self.interactive:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def show(self, scene: Scene) -> None:
        if scene != self._scene:
            self._scene = scene
            self._live.update(_picture(scene), refresh=self.interactive)

    def say(self, headline: str, detail: str = "") -> None:
        nodes = self._scene.nodes.values() if self._scene else ()
        strip = Text(" ").join(Text().join(use.letter for use in node.gpus) for node in nodes)
        cells = (
            Text(f"{time.monotonic() - self._began:4.1f}s", "dim"),
            *([strip] if strip else []),
            Text.assemble((headline, "bold"), f" {detail}" if detail else ""),
        )
        row = Table.grid(padding=(0, 2))
        row.add_row(*cells)
        self._story.append(row)
        if self.interactive:
            self._console.print(row)
        else:
            print(*cells, sep="  ", flush=True)

    def save(self) -> None:
        if self._svg and self._scene:
            console = Console(file=StringIO(), record=True, width=_SVG_WIDTH)
            console.print(*self._story, _picture(self._scene))
            self._svg.write_text(console.export_svg(title="gpupoold demo", code_format=_SVG))


def _picture(scene: Scene) -> RenderableType:
    nodes = Table.grid(padding=(1, 2), collapse_padding=True)
    for name, node in scene.nodes.items():
        nodes.add_row(Text(name), Text(" ").join(use.tile for use in node.gpus), Text(node.caption))
    legend = Text("   ").join(Text.assemble(use.tile, f" {use.name.lower()}") for use in Use)
    answer = Text.assemble(("stream ", "dim"), scene.answer[-66:]) if scene.answer else Text()
    answer.no_wrap = True
    body = Group(nodes, "", legend, "", answer)
    return Group("", Panel(body, title=Text(scene.pool), title_align="left", padding=(1, 2, 0, 2)))
