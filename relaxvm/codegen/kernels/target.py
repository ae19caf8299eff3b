"""What the compiler needs of a kind of hardware."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, NamedTuple

from relaxvm.codegen.kernels.settings import forced
from relaxvm.codegen.kernels.template import Template
from relaxvm.codegen.tir import nodes as tir
from relaxvm.codegen.tir.builder import StatementBuilder
from relaxvm.ir.dims import Dim
from relaxvm.ir.graph import Node, Region
from relaxvm.ir.primitive import Kind, Primitive
from relaxvm.ir.weight_formats.panels import WeightFormat
from relaxvm.vm.format.program import Kernel
from relaxvm.vm.platform import Platform

Pass = tuple[str, Callable[[Region], None]]
Progress = Callable[[str, int, int], object]  # (what is starting, steps done, steps in all)
Dump = Callable[[str, Callable[[], str]], None]  # (a file's name, what makes its text)


class MachineCode(NamedTuple):
    platform: Platform  # what the code needs, which may be less than the target has
    kernels: dict[str, Kernel]
    images: dict[str, bytes]


class Target(ABC):
    device: ClassVar[str]  # as a backend names it: "cpu" or "cuda"
    kind: ClassVar[str]  # as target strings and the bytecode's calls name it: "llvm" or "cuda"

    @property
    @abstractmethod
    def templates(self) -> Sequence[Template]:
        """In order of preference. The last is generic."""

    @property
    @abstractmethod
    def description(self) -> str:
        """A target string."""

    @property
    def identity(self) -> object:
        """All of it that the generated code depends on, for the cache."""
        return repr(self)

    @property
    def tuning_description(self) -> str:
        """What tuning records are stored under."""
        return self.description

    @property
    def multiplies_bfloat16(self) -> bool:
        """If not, storing activations in it would only cost conversions."""
        return True

    @property
    def byte_type(self) -> str | None:
        """int8 or uint8, if activations of that type multiply faster."""
        return None

    @property
    def tile_registers(self) -> int | None:
        """How many vector registers a microkernel's tile must fit in, if that limits it."""
        return None

    def tuning_threads(self, threads: int) -> int:
        """The number that a database's records are stored under."""
        return threads

    def for_threads(self, threads: int) -> Target:
        """The same, with kernels that offer enough work to this many of a CPU's threads."""
        return self

    def passes_before_templates(self) -> list[Pass]:
        return []

    def passes_before_fusion(self, as_released: bool = False) -> list[Pass]:
        """With `as_released`, those that lead to the kernels which released tuning records are for."""
        return []

    def passes_after_fusion(self, as_released: bool = False) -> list[Pass]:
        return []

    def warming_up(self) -> AbstractContextManager[None]:
        """Inside the block, a spare core may do the work that does not depend on the model."""
        return nullcontext()

    @abstractmethod
    def check_toolchain(self) -> None:
        """Raises an Error if this machine cannot compile for the target."""

    @abstractmethod
    def builder(self, kernel: tir.Kernel) -> StatementBuilder: ...

    @abstractmethod
    def launch_operands(self, kernel: tir.Kernel) -> Sequence[Dim]:
        """The integers that a call passes after the kernel's dynamic sizes."""

    @abstractmethod
    def compile(self, kernels: Iterable[tir.Kernel], write: Dump, report: Progress) -> MachineCode:
        """The kernels are written as they are asked for, so it may compile the first ones meanwhile."""

    def outline(self, kernel: tir.Kernel) -> list[Any]:
        """For `DebugInfo.outlines`."""
        return []

    def select_templates(self, region: Region, avoid: Collection[str] = (), as_released: bool = False) -> None:
        """Stores the choice on each anchor. Templates named in `avoid` are used only where they are forced."""
        templates = [item for item in self.templates if not (as_released and item.is_newer_than_records)]
        for node in region.walk():
            if node.op.kind is Kind.ANCHOR:
                node.template = self._select(node, templates, avoid)

    def _select(self, node: Node, templates: Sequence[Template], avoid: Collection[str]) -> Template:
        config = forced(node)
        candidates = [item for item in templates if not item.is_chain and item.can_compute(node, self)]
        implied = next((item.name for item in candidates if item.implied_by in config), None)
        if wanted := config.get("template", implied):
            # If it is not to be had, `Settings.close` reports that, after a chain has had its chance.
            plain = (item for item in candidates if item.pays_off is None)
            return next((item for item in candidates if item.name == wanted), None) or next(plain)
        allowed = (item for item in candidates if item.name not in avoid)
        return next(item for item in allowed if item.pays_off is None or item.pays_off(node, self))

    def has_template_for(self, primitive: Primitive) -> bool:
        return any(primitive in template.primitives for template in self.templates)

    def rivals_of(self, anchor: Node) -> list[str]:
        names = anchor.template.rivals
        return [
            name
            for name in names
            if any(item.name == name and item.can_compute(anchor, self) for item in self.templates)
        ]

    def weight_format(self, anchor: Node) -> WeightFormat | None:
        template: Template = anchor.template
        return template.weight_format(anchor, self) if template.weight_format else None
