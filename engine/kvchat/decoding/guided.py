"""Writes under a grammar, which removes invalid answers and nothing else.

The model chooses each token freely, and the grammar steps in only if it refuses the choice. Even
then the model may be right, since a grammar of JSON knows only one spelling of some values, and
only the keys that a schema lists. So the writer first follows the model for a while, and goes
back only if that comes to nothing.
"""

import codecs
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from kvchat.core.errors import JsonPath, OutputError
from kvchat.core.events import ClosedPaths
from kvchat.decoding.decoder import Decoder, Ended
from kvchat.decoding.grammar.ending import closed_paths, find_ending
from kvchat.decoding.grammar.matcher import Matcher, State
from kvchat.decoding.grammar.position import NUMBER_BYTES
from kvchat.decoding.sampling import Sampler

_MOST_BYTES_A_TOKEN = 8  # On average, in an ending.
_LONGEST_ENDING = 16_000  # bytes


class _Checkpoint(NamedTuple):
    written: int
    state: State


class GuidedWriter:
    def __init__(self, decoder: Decoder, matcher: Matcher, faults: Sequence[JsonPath]) -> None:
        """`faults` has, for each earlier attempt, the path of the value that was invalid."""
        self._decoder = decoder
        self._matcher = matcher
        self._faults = faults
        self._start = decoder.count
        self._checkpoints = [_Checkpoint(decoder.count, matcher.state)]
        """Each settled point so far."""
        self._may_add_keys = bool(matcher.json and matcher.json.open_rules != matcher.json.rules)
        # Forced tokens may split or spell JSON in another way than the model would. So they are
        # only a draft there, unless the device can't check drafts.
        self._skips_forced = not matcher.json or not decoder.can_draft

    @property
    def text(self) -> str:
        return self._since(self._start).decode(errors="replace")

    async def write(self, show: Callable[[str], None] | None = None) -> None:
        """Pass the text on, once it won't be taken back. Raises Ended if the tokens run out."""
        decoder, shown = self._decoder, self._start
        characters = codecs.getincrementaldecoder("utf-8")(errors="replace")
        while not self._matcher.finished:
            await self._step()
            if self._matcher.finished and self._matcher.position.number and decoder.left:
                # A `3` may yet become `3e-5`.
                await self._follow_spelling(await self._sample(None))
            # A forced opening waits for the first pass, or it would pass for a quick first token.
            if show and (decoder.first_token_at or self._matcher.finished):
                show(characters.decode(self._since(shown)))
                shown = decoder.count

    def close(self) -> ClosedPaths | None:
        """Take back as little as makes room for a valid ending, and write that, if there is one."""
        decoder, matcher = self._decoder, self._matcher
        limit = latest = decoder.count + decoder.left
        most_bytes = min((limit - self._start) * _MOST_BYTES_A_TOKEN, _LONGEST_ENDING)
        for written, state in reversed(self._checkpoints):
            if written > latest and written > self._start:
                continue
            matcher.back_to(state)
            ending = find_ending(matcher, most_bytes)
            if ending is None:
                latest = (self._start + written) // 2
            elif written + len(ending) > limit:
                latest = written - (written + len(ending) - limit) // 4
            else:
                decoder.back_to(written)
                self._write(ending)
                text = matcher.text_of(ending)
                return closed_paths(state.position, text) if matcher.json else {"$": "cut"}
        return None

    async def _step(self) -> None:
        matcher = self._matcher
        if self._skips_forced and (forced := matcher.forced()):
            self._accept(forced)
            return
        wish = await self._sample(matcher)
        if not await self._follow(wish) and not await self._follow_unlisted_keys(wish):
            self._accept(await self._in_place_of(wish))

    async def _follow(self, wish: int) -> bool:
        if self._matcher.admits([wish]):
            self._accept([wish])
            return True
        return self._matcher.json is not None and await self._follow_spelling(wish)

    async def _follow_spelling(self, wish: int) -> bool:
        """Let the model finish a number or an escape, as in `3e-5`, and ask the grammar again."""
        decoder, matcher = self._decoder, self._matcher
        departure, checkpoint = decoder.count, self._checkpoints[-1]
        position = matcher.position
        if not self._may_be_a_spelling(matcher.text_of([wish])):
            return False
        while True:
            data = matcher.text_of([wish])
            stops = wish in matcher.model.stop_tokens
            if ends_number := bool(position.number) and (stops or data[:1] not in NUMBER_BYTES):
                break
            following = position.after(data)
            is_control = wish in matcher.model.vocabulary.control_tokens
            if following is None or following.is_overlong or not data or is_control:
                decoder.back_to(departure)
                return False
            self._write([wish])
            if (position := following).settled:
                break
            wish = await self._sample(None)
        written, read = self._since(checkpoint.written), list(matcher.tokens)
        accepted = matcher.accept_respelled(checkpoint.state, written, ends_number=ends_number)
        if not accepted or (decoder.count == departure and matcher.tokens == read):
            decoder.back_to(departure)
            return False
        self._mark()
        return True

    def _may_be_a_spelling(self, data: bytes) -> bool:
        matcher, position = self._matcher, self._matcher.position
        following = position.after(data)
        if position.settled and following and following.number:
            before = data.removesuffix(following.number)
            return any(matcher.admits_text(before + bytes([byte])) for byte in b"-0123456789")
        return not position.settled or b"\\" in data or b"\x7f" in data

    async def _follow_unlisted_keys(self, wish: int) -> bool:
        """Let the model add keys of its own, if it then ends the value validly with no help."""
        decoder, listed_only = self._decoder, self._matcher
        if not self._may_add_keys:
            return False
        following = listed_only.position.after(listed_only.text_of([wish]))
        if not following or not (following.wants_key or listed_only.position.wants_key):
            return False
        departure, checkpoints = decoder.count, len(self._checkpoints)
        self._matcher = listed_only.with_unlisted_keys()
        try:
            while await self._follow(wish):
                self._may_add_keys = False  # A second attempt could waste as much again.
                if self._matcher.finished:
                    return True
                wish = await self._sample(self._matcher)
        except Ended as end:
            if end.finish != "length":
                raise
        self._matcher = listed_only
        del self._checkpoints[checkpoints:]
        decoder.back_to(departure)
        return False

    async def _in_place_of(self, wish: int) -> list[int]:
        """What is valid, and closest to a token that isn't."""
        matcher = self._matcher
        closing = matcher.position.to_end_of_string(matcher.text_of([wish]))
        if closing and matcher.admits(tokens := matcher.encode(closing)):
            return tokens  # Only what followed the string was wrong, so the string stays as it is.
        if forced := matcher.forced():
            return forced
        logits = matcher.masked(await self._decoder.logits(matcher))
        fallback = None
        while np.isfinite(logits.max()):
            token = self._decoder.pick(logits, self._sampler(), again=True)
            if matcher.admits([token]):
                if not self._is_padding(token):
                    return [token]
                fallback = fallback or [token]
            logits[token] = -np.inf
        if fallback is None:
            raise OutputError("No valid token can follow.", matcher.position.path)
        return fallback

    def _is_padding(self, token: int) -> bool:
        """Whether the token only adds to a number or to whitespace that the model was done with."""
        matcher, position = self._matcher, self._matcher.position
        if not matcher.json or position.string is not None:
            return False
        data = matcher.text_of([token])
        if data.isspace():
            return bool(position.blank) or self._decoder.count == self._start
        return data[:1] in NUMBER_BYTES and matcher.may_end_number

    async def _sample(self, drafted_within: Matcher | None) -> int:
        return self._decoder.pick(await self._decoder.logits(drafted_within), self._sampler())

    def _sampler(self) -> Sampler:
        """Only a value that was invalid is drawn anew, so the others stay as they were."""
        path, sampler = self._matcher.position.path, self._decoder.sampler
        attempts = sum(_passes_through(path, fault) for fault in self._faults)
        return sampler.for_retry(attempts) if attempts else sampler

    def _accept(self, tokens: list[int]) -> None:
        self._write(tokens)
        self._matcher.accept(tokens)
        self._mark()

    def _write(self, tokens: list[int]) -> None:
        for token in tokens:
            self._decoder.push(token)

    def _mark(self) -> None:
        if self._matcher.position.settled:
            self._checkpoints.append(_Checkpoint(self._decoder.count, self._matcher.state))

    def _since(self, count: int) -> bytes:
        stops = self._matcher.model.stop_tokens
        return self._matcher.text_of([t for t in self._decoder.since(count) if t not in stops])


def _passes_through(path: JsonPath, part: JsonPath) -> bool:
    """A path within a tool's arguments is only a part of the path within its call."""
    return any(path[start : start + len(part)] == part for start in range(len(path) + 1))
