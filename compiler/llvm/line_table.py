"""The debug metadata that ties instructions to lines of the user's source, for profilers and sanitisers."""

from __future__ import annotations

import os
import re

from ..ir import Location
from .writer import quoted

_FIRST_NODE = 1000  # a back end numbers its own metadata below this


def plain_path(path: str) -> str:
    """Assemblers differ in how they read escapes, so a character that would need one becomes `_`. Windows takes `/`
    between folders too."""
    return re.sub(r'[^ -~]|["\\]', "_", path.replace(os.sep, "/"))


class LineTable:
    """`emission` is LLVM's name for how much to emit: "LineTablesOnly", or "DebugDirectivesOnly" for bare `.loc`."""

    def __init__(self, symbol: str, kernel: Location, emission: str) -> None:
        self._nodes: dict[str, str] = {}
        self._attachments: dict[tuple[str, int], str] = {}
        file = self._file(kernel)
        self._unit = self._node(f"distinct !DICompileUnit(language: DW_LANG_C, file: {file}, emissionKind: {emission})")
        self.function = self._node(
            f"distinct !DISubprogram(name: {quoted(symbol)}, file: {file}, line: {kernel.line}, "
            f"scopeLine: {kernel.line}, type: !DISubroutineType(types: !{{}}), "
            f"spFlags: DISPFlagDefinition | DISPFlagOptimized, unit: {self._unit})"
        )

    def _node(self, text: str) -> str:
        return self._nodes.setdefault(text, f"!{_FIRST_NODE + len(self._nodes)}")

    def _file(self, location: Location) -> str:
        return self._node(f'!DIFile(filename: {quoted(plain_path(location.file))}, directory: "")')

    def attachment(self, location: Location) -> str:
        """What follows an instruction. Code from Tilewright's library counts as the line that called it."""
        user = location.user
        if (line := (user.file, user.line)) not in self._attachments:
            file = self._file(user)
            scope = self._node(f"!DILexicalBlockFile(scope: {self.function}, file: {file}, discriminator: 0)")
            self._attachments[line] = f", !dbg {self._node(f'!DILocation(line: {user.line}, scope: {scope})')}"
        return self._attachments[line]

    def metadata(self) -> list[str]:
        version = self._node('!{i32 2, !"Debug Info Version", i32 3}')
        named = [f"!llvm.dbg.cu = !{{{self._unit}}}", f"!llvm.module.flags = !{{{version}}}"]
        return [*named, *(f"{name} = {text}" for text, name in self._nodes.items())]
