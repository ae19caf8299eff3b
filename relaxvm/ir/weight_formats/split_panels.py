"""int8 weights for an instruction that sums two products of bytes in int16, such as `vpmaddubsw`.

Inputs of up to 255 saturate it only where a pair of weights sums to over 128 in magnitude. A step at which any of a
vector's columns has such a pair is split in two, which each have one weight of every pair.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from relaxvm.ir import dims, scalar
from relaxvm.ir.dims import Dim, Shape
from relaxvm.ir.opcodes import Opcode
from relaxvm.ir.scalar import Expr
from relaxvm.ir.weight_formats.dot_panels import DotPanels
from relaxvm.ir.weight_formats.panels import Column

MOST_STEPS = 1 << 16
_LARGEST_PAIR = 128
_EVEN_BYTES = 0x00FF00FF
_ODD_BYTES = ~_EVEN_BYTES


def saturating_steps(words: np.ndarray, lanes: int) -> np.ndarray:
    """From words of four weights, as [column, step], to a flag for each [vector, step]."""
    weights = words.view(np.int8)
    is_large = abs(np.add(weights[:, ::2], weights[:, 1::2], dtype=np.int16)) > _LARGEST_PAIR
    return np.maximum.reduceat(is_large.view(np.uint16), range(0, len(words), lanes)).astype(bool)


def split_where_needed(plain: DotPanels, columns: np.ndarray, lanes: int) -> DotPanels:
    """For weights of shape [column, ...], in one group."""
    is_split = saturating_steps(plain.encode(columns), lanes)
    steps = is_split.shape[1]
    unit = max(steps // 16, 1)  # so that layers of one shape are likely to share a kernel
    splits = min(-(-int(is_split.sum(1).max()) // unit) * unit, steps)
    return SplitPanels(plain.width, plain.word, plain.run, lanes, splits) if splits else plain


def second_half(word: Expr) -> Expr:
    return scalar.apply(Opcode.AND, word, _ODD_BYTES)


def split_step(word: Expr) -> Expr:
    """The step that a second half belongs to."""
    return word & 0xFF | scalar.apply(Opcode.SHIFT_RIGHT, word, 8) & 0xFF00


@dataclass(frozen=True)
class SplitPanels(DotPanels):
    """A column's steps are followed by how many its vector splits, and by their second halves.

    A first half has the even bytes. A second half has the odd ones, and its step's number in the others.
    """

    lanes: int
    splits: int  # that there is room for

    def encode(self, columns: np.ndarray) -> np.ndarray:
        words = super().encode(columns)
        is_split, vector = saturating_steps(words, self.lanes), np.arange(len(words)) // self.lanes
        steps = np.argsort(~is_split, kind="stable")[:, : self.splits].astype(np.int32)[vector]
        counts = is_split.sum(1, np.int32, keepdims=True)[vector]
        halves = np.take_along_axis(words, steps, 1) & _ODD_BYTES | steps & 0xFF | steps >> 8 << 16
        firsts = np.where(is_split[vector], words & _EVEN_BYTES, words)
        return np.hstack([firsts, counts, halves * (np.arange(self.splits) < counts)])

    def decode(self, encoded: np.ndarray, sizes: Sequence[int]) -> np.ndarray:
        words, halves = encoded[:, : -self.splits - 1].copy(), encoded[:, -self.splits :]
        places = np.arange(len(words))[:, None], halves & 0xFF | halves >> 8 & 0xFF00
        np.bitwise_or.at(words, places, halves & _ODD_BYTES)
        return super().decode(words, sizes)

    def element(self, column: Column, index: Shape, sizes: Shape) -> Expr:
        start = dims.product(sizes) // self.run * self._words_per_run + 1

        def whole(step: Dim) -> Expr:
            def own_half(at: Shape) -> Expr:
                word = column(start + at[0])
                is_own = scalar.equal(split_step(word), scalar.index_value(step, "int32"))
                return scalar.where(is_own, second_half(word), 0)

            return column(step) + scalar.reduce(Opcode.ADD, [self.splits], own_half)

        return super().element(whole, index, sizes)
