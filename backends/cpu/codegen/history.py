"""The words that a thread keeps from one program to the next. They are zero when it joins a launch."""

from __future__ import annotations

from ....compiler.llvm.writer import Typed
from .writer import Variable, VectorWriter

HISTORY = Typed("ptr", "%history")


class History:
    def __init__(self, w: VectorWriter) -> None:
        self.w, self.words = w, 0

    def word(self) -> Variable:
        """A new one, for the function that runs a program."""
        self.words += 1
        return Variable(self.w.at_entry(f"getelementptr i64, {HISTORY}, i64 {self.words - 1}").name, "i64")

    def allocate(self) -> Typed:
        address = self.w.on_stack(f"[{self.words} x i64]")
        self.w.line(f"store [{self.words} x i64] zeroinitializer, {address}")
        return address
