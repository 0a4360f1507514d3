"""Branches and loops as basic blocks, with registers flowing through them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from .registers import Registers, RegisterWriter
from .writer import Typed

_ROLLED = "!999"  # a metadata node, between a back end's own and the line table's


class BranchWriter(RegisterWriter):
    def either(self, condition: Typed, then: Callable[[], Any], otherwise: Callable[[], Any] = list) -> Registers:
        """A branch. Each arm returns the registers that it hands on, if any."""
        labels, arms = [self.fresh("b") for _ in range(3)], []
        self.line(f"br {condition}, label %{labels[0]}, label %{labels[1]}")
        for label, build in zip(labels, (then, otherwise)):
            self.start_block(label)
            with self.scope():
                arms.append((build() or [], self.label))
            self.line(f"br label %{labels[2]}")
        self.start_block(labels[2])
        (left, from_left), (right, from_right) = arms
        phis = (f"phi {a.type} [{a.name}, %{from_left}], [{b.name}, %{from_right}]" for a, b in zip(left, right))
        return [self.effect(register.type, phi) for register, phi in zip(left, phis)]

    def when(self, mask: Typed, action: Callable[[], Any], otherwise: Sequence[Typed] = ()) -> Registers:
        """What `action` returns in the lanes where `mask` holds, and `otherwise` in the rest."""
        if mask.name in ("0", "1"):
            return action() if mask.name == "1" else list(otherwise)
        return self.either(mask, action, lambda: list(otherwise))

    def only_when(self, mask: Typed, action: Callable[..., object], *args: Any) -> None:
        """Do `action(*args)` in the lanes where `mask` holds."""

        def act() -> None:
            action(*args)

        self.when(mask, act)

    def repeat(
        self,
        initial: Registers,
        test: Callable[[Registers], Typed],
        body: Callable[[Registers], Registers],
        rolled: bool = False,
    ) -> Registers:
        """A loop. If it is `rolled`, no later stage may unroll it."""
        if rolled:
            self.declarations[_ROLLED] = f'{_ROLLED} = distinct !{{{_ROLLED}, !{{!"llvm.loop.unroll.disable"}}}}'
        (head, inside, after), before = (self.fresh("b") for _ in range(3)), self.label
        self.line(f"br label %{head}")
        self.start_block(head)
        position, carried = len(self.lines), [Typed(value.type, self.fresh()) for value in initial]
        self.lines.append("")  # for the phis, which need the body's last block
        self.line(f"br {test(carried)}, label %{inside}, label %{after}")
        self.start_block(inside)
        with self.scope():
            following = body(carried)
        self.lines[position] = "\n".join(
            f"  {own.name} = phi {own.type} [{first.name}, %{before}], [{last.name}, %{self.label}]"
            for own, first, last in zip(carried, initial, following)
        )
        self.line(f"br label %{head}" + f", !llvm.loop {_ROLLED}" * rolled)
        self.start_block(after)
        return carried
