"""Stop strings, in text that arrives piece by piece."""

from __future__ import annotations

from collections.abc import Iterable, Iterator


def until(pieces: Iterable[str], stops: str | Iterable[str]) -> Iterator[str]:
    """The text before the first stop string. What may turn out to begin one is held back."""
    stops = [stops] if isinstance(stops, str) else list(stops)
    if not all(isinstance(stop, str) and stop for stop in stops):
        raise ValueError(f"a stop string must be text and not empty, got {stops}")
    return filter(None, _until(pieces, stops))


def _until(pieces: Iterable[str], stops: list[str]) -> Iterator[str]:
    text = ""
    for piece in pieces:
        text += piece
        if found := [text.index(stop) for stop in stops if stop in text]:
            yield text[: min(found)]
            return
        starts = (at for at in range(len(text)) if any(s.startswith(text[at:]) for s in stops))
        safe = next(starts, len(text))
        yield text[:safe]
        text = text[safe:]
    yield text
