"""Lists the ways in which a solution may hold the reference's weights, the likeliest first.

A solution that is right on redrawn weights in any of them is right, so the others are tried only after a mismatch.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from harness.judge.weights.links import Link, pair
from harness.problem.state import Entry

MOST_GUESSES = 24


@dataclass(frozen=True)
class Sharing:
    method: str  # "name", "value", "order", "seed", or "none" where the reference has no weights.
    links: tuple[Link, ...] = ()
    loaded: tuple[Link, ...] = ()  # The solution gets these once it is built.
    given: tuple[Link, ...] = ()  # Its constructor gets these as it makes them, so that it may fold or pack them.
    missing: tuple[Entry, ...] = ()  # The reference's tensors that have no link.

    @property
    def works_in_place(self) -> bool:
        """Says whether `load_state_dict` would give the solution new weights, as it does the reference."""
        alike = (
            not e.transposed and (e.ours.shape, e.ours.kind) == (e.theirs.shape, e.theirs.kind) for e in self.loaded
        )
        return self.method != "seed" and all(alike)

    @property
    def ignored(self) -> list[str]:
        """Names the missing weights that start with no effect, as a norm's do, so that only a redraw shows the lack."""
        weights = (e for e in self.missing if e.kind == "parameter" or e.size == max(e.shape, default=0) > 1)
        return [entry.name or "" for entry in weights if entry.constant in (0, 1)]

    @property
    def movable(self) -> list[str]:
        """Names the tensors to redraw although they start as one value."""
        return [link.name for link in self.links if link.ours.constant is not None] + self.ignored


class Pairing:
    """`updated` names the tensors that a call of the reference changes, which must be loaded in any case."""

    def __init__(self, ours: Sequence[Entry], theirs: Sequence[Entry], updated: Sequence[str]) -> None:
        self._ours, self._theirs, self._updated = ours, theirs, updated
        self._links = pair(ours, theirs, names_first=True)
        if len(self._links) < len(ours) or any(link.evidence != "name" for link in self._links):
            self._links = pair(ours, theirs, names_first=False)
        loading = self._loading(self._links)
        self.first = self._constructing(self._links) if loading.method == "seed" else loading

    def _loading(self, links: Sequence[Link]) -> Sharing:
        """Loads every tensor that has a link."""
        serials, linked = {link.ours.serial for link in links} - {None}, {link.ours for link in links}
        missing = tuple(entry for entry in self._ours if entry not in linked and entry.serial not in serials)
        held = tuple(link for link in links if link.is_held)
        given = (e for e in links if e.theirs.serial is not None and (e.ours.constant is not None or not e.is_equal))
        evidence = {link.evidence for link in links}
        method = "order" if "order" in evidence else "value" if evidence - {"name"} else "name"
        if len(held) < len(links) or any(entry.kind == "parameter" for entry in missing):
            method = "seed"
        return Sharing(method if self._ours else "none", tuple(links), held, tuple(given), missing)

    def _constructing(self, links: Sequence[Link]) -> Sharing:
        """Leaves to the seed what is random, and gives the constructor the redrawn constants."""
        loading = self._loading([e for e in links if e.is_equal or e.evidence == "name" or e.name in self._updated])
        constants = [link for link in loading.links if link.ours.constant is not None and link.is_equal]
        unseen = [link for link in constants if link.theirs.serial is None]
        loaded = tuple(link for link in loading.loaded if link in unseen or link.name in self._updated)
        return replace(loading, method="seed", loaded=loaded, given=tuple(e for e in constants if e not in unseen))

    def _guesses(self, redrawn: bool) -> list[list[Link]]:
        """Groups the links whose tensors could as well be exchanged. Constants differ only once they are redrawn."""
        groups: dict[object, list[Link]] = {}
        for link in self._links:
            if link.evidence == "order" or (link.evidence == "constant" and redrawn and link.ours.extremes):
                start = link.theirs.constant if link.evidence == "constant" else None
                groups.setdefault((link.ours.shape, link.theirs.shape, link.theirs.kind, start), []).append(link)
        return list(groups.values())

    def _reordered(self, redrawn: bool) -> Iterator[list[Link]]:
        def choices(group: list[Link]) -> Iterator[list[Link]]:
            shape = group[0].ours.shape
            turns = (False, True) if group[0].evidence == "order" and shape == shape[:1] * 2 else [group[0].transposed]
            for others, turn in itertools.product(itertools.islice(itertools.permutations(group), MOST_GUESSES), turns):
                yield [replace(a, theirs=b.theirs, transposed=turn) for a, b in zip(group, others, strict=True)]

        for choice in itertools.islice(itertools.product(*map(choices, self._guesses(redrawn))), MOST_GUESSES):
            changed = {link.ours: link for group in choice for link in group}
            yield [changed.get(link.ours, link) for link in self._links]

    def alternatives(self, redrawn: bool) -> Iterator[Sharing]:
        """Yields the other ways that could explain a mismatch on the first weights, or on `redrawn` ones."""

        def effect(sharing: Sharing) -> object:
            changes = frozenset(link for link in sharing.loaded if redrawn or not link.is_equal)
            return changes, redrawn and frozenset(sharing.given)

        seen = {effect(self.first)}
        orders = (pair(self._ours, self._theirs, names_first) for names_first in (True, False))
        for links in itertools.chain(orders, self._reordered(redrawn)):
            for sharing in (self._loading(links), self._constructing(links)):
                if effect(sharing) not in seen:
                    seen.add(effect(sharing))
                    yield sharing

    def spare(self) -> list[str]:
        """Names the solution's parameters and buffers that have no link."""
        linked = {each for link in self._links for each in (link.theirs, link.theirs.serial)} - {None}
        return [e.name for e in self._theirs if e.name and e.kind != "attribute" and not {e, e.serial} & linked]

    def doubt(self, redrawn: bool) -> str:
        """Says why a solution that fails in every way may not have had the reference's weights, or returns ""."""
        missing = self._loading(self._links).missing
        lacking = self.first.ignored if redrawn else [e.name for e in missing if e.extremes and e.constant is None]
        if lacking and (spare := self.spare()):
            return f"the reference's {lacking[0]} has no counterpart, and its own {spare[0]} has none in the reference"
        orders = math.prod(math.factorial(len(group)) for group in self._guesses(redrawn))
        return "too many of its tensors have one shape, and neither names nor values pair them" * (
            orders > MOST_GUESSES
        )
