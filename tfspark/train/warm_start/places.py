"""Finds where each row or column of a variable was, before its vocabulary or its bins changed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pandas as pd

from tfspark.data.schema import shape_text
from tfspark.graph.id_flow import IdFlow, Span

#: For some axes, the earlier index of each index, or -1 for one that is new.
Places: TypeAlias = dict[int, np.ndarray]


class Unmatched(Exception):
    """Says why a variable cannot be taken from what was saved."""


@dataclass(frozen=True)
class Vocabulary:
    tokens: np.ndarray
    ids: np.ndarray
    has_buckets: bool = False  # whether ids for OOV tokens may follow the last token's

    @property
    def start(self) -> int:
        return int(self.ids.min()) if len(self.ids) else 0

    @property
    def end(self) -> int:
        return int(self.ids.max(initial=-1)) + 1


@dataclass(frozen=True)
class OtherTokens:
    """A lookup whose entries have changed. ``then`` is None if the earlier ones are not known."""

    name: str
    then: Vocabulary | None
    now: Vocabulary

    def earlier(self, size: int, earlier_size: int) -> np.ndarray:
        """The ``Places`` of an axis that has one index for each id."""
        if (then := self.then) is None:
            raise Unmatched(f"it depends on {self.name}, whose earlier tokens were not saved")
        now, places = self.now, np.full(max(size, self.now.end), -1)
        special = np.arange(min(now.start, then.start))  # the mask and the OOV tokens
        places[special] = special
        if now.has_buckets:
            after = np.arange(max(0, min(size - now.end, earlier_size - then.end)))
            places[now.end + after] = then.end + after
        else:  # behind a batch norm, even a column that no token has ever used adds to the output
            spare = np.arange(max(now.end, then.end), size)
            places[spare] = spare
        found = pd.Index(then.tokens).get_indexer(pd.Index(now.tokens))
        places[now.ids[found >= 0]] = then.ids[found[found >= 0]]
        return np.where(places < earlier_size, places, -1)[:size]

    @property
    def count(self) -> int:
        return self.now.end

    @property
    def growth(self) -> int:
        return 0 if self.then is None else self.now.end - self.then.end


@dataclass(frozen=True)
class OtherBins:
    """The same for a ``Discretization``, with its boundaries then and now."""

    layer: str
    then: np.ndarray | None
    now: np.ndarray
    may_differ: bool  # whether a bin may start from a saved bin that it does not lie within

    def earlier(self, size: int, earlier_size: int) -> np.ndarray:
        if (then := self.then) is None:
            raise Unmatched(f"it depends on {self.name}, whose earlier boundaries were not saved")
        if not (self.may_differ or np.isin(then, self.now).all()):
            raise Unmatched(
                f"{self.name} has other bin boundaries; list {self.layer!r} itself, and each bin "
                "starts from the saved bin that holds its middle"
            )
        edges = np.concatenate([[-np.inf], self.now, [np.inf]])
        places = np.arange(max(size, self.count))
        places[self.count : len(then) + 1] = -1
        places[: self.count] = np.searchsorted(then, (edges[:-1] + edges[1:]) / 2, side="right")
        return np.where(places < earlier_size, places, -1)[:size]

    @property
    def name(self) -> str:
        return f"the layer {self.layer!r}"

    @property
    def count(self) -> int:
        return len(self.now) + 1

    @property
    def growth(self) -> int:
        return 0 if self.then is None else len(self.now) - len(self.then)


Change: TypeAlias = OtherTokens | OtherBins


def find_places(
    name: str,
    shape: Sequence[int],
    earlier: Sequence[int],
    flow: IdFlow,
    changes: Mapping[str, Change],
) -> Places:
    """The places of the variable ``name``, whose saved value has the shape ``earlier``."""
    if name in flow.lost:
        raise Unmatched(
            f"it depends on {changes[flow.lost[name]].name}, which has changed, other than by a "
            "row or a column for each id"
        )
    found: list[tuple[int, np.ndarray]] = []
    if len(shape) == len(earlier):
        for table in flow.rows.get(name, ()):
            rows = np.arange(shape[0])
            if table is not None:
                rows = changes[table].earlier(shape[0], earlier[0])
            elif shape[0] < earlier[0] or (shape[0] > earlier[0] and name in flow.hashed):
                continue
            found.append((0, np.where(rows < earlier[0], rows, -1)))
        for axis, spans in flow.spans.get(name, ()):
            found.append((axis % len(shape), _columns(spans, shape[axis], earlier[axis], changes)))
    places = dict(found)
    if any(not np.array_equal(places[axis], each) for axis, each in found):
        raise Unmatched("several inputs index it, and their tokens have not changed alike")
    others = [axis for axis in range(len(shape)) if axis not in places]
    if len(shape) != len(earlier) or any(shape[axis] != earlier[axis] for axis in others):
        raise Unmatched(f"it is {shape_text(shape)}, and was {shape_text(earlier)}")
    return {
        axis: each
        for axis, each in places.items()
        if not np.array_equal(each, np.arange(earlier[axis]))
    }


def moved(saved: np.ndarray, fresh: np.ndarray, places: Places) -> np.ndarray:
    """Return ``fresh``, with each part that has an earlier place taken from ``saved``."""
    for axis, earlier in places.items():
        saved = saved.take(np.maximum(earlier, 0), axis)
    for axis, earlier in places.items():
        new = (slice(None),) * axis + (earlier < 0,)
        saved[new] = fresh[new]
    return saved


def _columns(
    spans: Sequence[Span], size: int, earlier_size: int, changes: Mapping[str, Change]
) -> np.ndarray:
    """The places of an axis on which encodings lie side by side with other features."""
    growths = [changes[span.table].growth for span in spans]
    # An encoding that is wider than its vocabulary may have a fixed width.
    is_tight = [span.width == changes[span.table].count for span in spans]
    options = np.multiply(growths, is_tight), np.zeros(len(spans), int), np.array(growths)
    growth = next((each for each in options if each.sum() == size - earlier_size), None)
    if growth is None:
        raise Unmatched(
            f"its size went from {earlier_size} to {size}, which new tokens do not explain"
        )
    places, shift = np.arange(size), 0
    for span, grown in zip(spans, growth, strict=True):
        own = changes[span.table].earlier(span.width, span.width - grown)
        end = span.start + span.width
        places[span.start : end] = np.where(own < 0, -1, own + span.start - shift)
        places[end:] -= grown
        shift += grown
    return places
