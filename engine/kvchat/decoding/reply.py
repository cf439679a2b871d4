"""The course of a reply: thinking, if any; then free text, a guided value or tool calls."""

from collections.abc import Iterator
from typing import Any

from kvchat.constraints import Constraint, JsonSchema
from kvchat.constraints.json_grammar import JsonGrammar
from kvchat.decoding.calls import call_grammar, read_calls, whole_calls
from kvchat.decoding.grammar.writer import GuidedWriter
from kvchat.decoding.pen import Ended, Language, Pen
from kvchat.decoding.scanner import Scanner
from kvchat.errors import DeadlineError, LengthError, OutputError
from kvchat.events import ClosedPaths, Finish, Reasoning, Text
from kvchat.messages import ToolCall
from kvchat.prompt.window import Prompt
from kvchat.request import ATTEMPTS, Request

_ROOM_FOR_A_VALUE = 256  # tokens
_MAX_BLANK_TOKENS = 3
Pieces = Iterator[Text | Reasoning]


class ReplyWriter:
    """Run `write` to its end, then read the attributes."""

    def __init__(self, language: Language, pen: Pen, request: Request, prompt: Prompt) -> None:
        self.text = self.reasoning = ""
        self.value: Any = None
        self.calls: tuple[ToolCall, ...] = ()
        self.finish: Finish = "stop"
        self.closed_paths: ClosedPaths = {}
        self._faults = list(request.faults)
        self._language, self._pen, self._request, self._prompt = language, pen, request, prompt
        template = language.template
        self._vocabulary, self._dialect = template.vocabulary, template.dialect
        self._thinking = template.thinking if request.raw is None else None
        self._tools = request.callable_tools
        self._must_call = request.tool_choice not in ("auto", "none")

    def write(self) -> Pieces:
        try:
            if self._prompt.opens_thinking:
                yield from self._think()
            opener, text = self._open(may_think=not self._prompt.opens_thinking)
            while self._thinking and opener in self._thinking.openers:
                yield from self._think(text)
                opener, text = self._open(may_think=self._thinking_budget() > 0)
            yield from self._answer(opener, text)
        except Ended as end:
            self.finish = end.finish
            if end.finish != "cancelled" and (self._request.output or self._must_call):
                raise self._out_of_tokens("any output", "") from None

    def _open(self, *, may_think: bool) -> tuple[str | None, str]:
        """Let the model show how it begins: which opener, if any, and the text beyond it.

        With no opener, the text is what was written while one still seemed possible.
        """
        pen, thinking = self._pen, self._thinking
        signs = self._signs_of_a_call()
        if thinking:
            others = [*(thinking.openers if may_think else ()), *filter(None, [thinking.answer])]
            signs |= {opener: opener for opener in others}
        blanks = _MAX_BLANK_TOKENS if thinking and not thinking.answer else 0
        text, start = "", pen.count
        while signs or blanks:
            token = pen.sample()
            ahead = text + self._vocabulary.decode([token])
            if blanks and ahead.isspace():
                pen.write(token)
                blanks, start = blanks - 1, pen.count
                continue
            fitting = [sign for sign in signs if sign.startswith(ahead) or ahead.startswith(sign)]
            if not fitting or ahead == text:
                break
            text, blanks = text + pen.write(token), 0
            if text.startswith(fitting[0]):
                opener = signs[fitting[0]]
                return opener, text[len(opener) :]
        if self._request.output or self._must_call or (thinking and thinking.answer):
            pen.back_to(start)
            return None, ""
        return None, text

    def _signs_of_a_call(self) -> dict[str, str]:
        """Each text that shows a call to have begun, with the opener that it starts with."""
        dialect, tools = self._dialect, self._request.tools
        if not tools or (self._must_call and not dialect.other_middles):
            return {}
        openers = [self._trigger(opener) for opener in (dialect.opener, *dialect.other_openers)]
        if not dialect.opener.startswith("{"):
            return {opener: opener for opener in openers}
        # Bare JSON may as well be an answer, until it has named a tool.
        names = [f'{dialect.call[0]}{tool.name}"' for tool in tools]
        return {opener + name: opener for opener in openers for name in names}

    def _trigger(self, opener: str) -> str:
        """A tag counts before its last character, which tokens often merge with what follows."""
        spelled_out = opener.endswith(">") and opener not in self._vocabulary.controls
        return opener[:-1] if spelled_out else opener

    def _thinking_budget(self) -> int:
        pen, setting = self._pen, self._request.settings.thinking
        total = pen.count + pen.left
        budget = total if setting is None or setting is True else int(setting)
        if self._request.output or self._must_call:  # Leave room for what was asked for.
            room = total - total // 2
            if setting is not None and setting is not True:
                room = min(room, _ROOM_FOR_A_VALUE)
            budget = min(budget, total - room)
        return budget - pen.count

    def _think(self, text: str = "") -> Pieces:
        assert self._thinking is not None
        closer, budget = self._thinking.closer, self._thinking_budget()
        banned = self._language.stop_tokens if self._request.output or self._must_call else ()
        scanner = Scanner([closer])
        blank = "\n\n" if self.reasoning else ""
        for piece in self._free_text(scanner, text, limit=budget, banned=set(banned)):
            # Whitespace at either end belongs to the tags.
            piece, blank = blank + piece, ""
            piece = piece if self.reasoning else piece.lstrip()
            if shown := piece.rstrip():
                self.reasoning += shown
                yield Reasoning(shown)
            blank = piece[len(shown) :]
        self._pen.write_markup("" if scanner.found else closer)
        self._pen.write_markup(self._thinking.resume)

    def _answer(self, opener: str | None, text: str) -> Pieces:
        """Write what follows the thinking, starting over if it fails before any of it is shown."""
        start = self._pen.count
        while True:
            try:
                yield from self._attempt(opener, text)
                return
            except OutputError as error:
                if self._pen.cancel.is_set():
                    raise Ended("cancelled") from None
                self._faults.append(error.path)
                attempts = len(self._faults)
                hopeless = self.text or isinstance(error, LengthError | DeadlineError)
                if hopeless or (self._tools and not self._request.settings.guide_calls):
                    raise
                if attempts >= ATTEMPTS:
                    raise error.after(attempts) from None
            self._pen.back_to(start)

    def _attempt(self, opener: str | None, text: str) -> Pieces:
        pen, dialect = self._pen, self._dialect
        answer_opener = self._thinking.answer if self._thinking else ""
        if self._must_call and opener in (None, answer_opener):
            pen.back_to(self._before(opener))
            opener = self._trigger(dialect.opener)
            pen.write_markup(opener)
        refused: list[int] = []
        if opener and opener != answer_opener:
            start = self._before(opener + text)
            if self._tools and self._call(opener, text):
                return
            # The model declined with an empty list, or may not call: the prompt still offers
            # tools then, for the cache's sake. It starts again, and with another token.
            refused = pen.written[start:][:1]
            pen.back_to(start)
            self._tools, opener, text = (), None, ""
        if opener is None:
            pen.write_markup(answer_opener)
        if self._request.output:
            yield from self._guided(self._request.output)
        else:
            yield from self._prose(self._shown(pen.sample(banned=refused)) if refused else text)

    def _before(self, text: str | None) -> int:
        """How many tokens had been written before this, the latest text."""
        written, count = self._pen.written, self._pen.count
        while count and len(self._vocabulary.decode(written[count:])) < len(text or ""):
            count -= 1
        return count

    def _prose(self, text: str) -> Pieces:
        dialect, stops = self._dialect, self._request.settings.stop
        trigger = self._trigger(dialect.opener)
        ends = [self._thinking.closer] if self._thinking and self._thinking.answer else []
        calls = [trigger] if self._request.tools and dialect.anywhere else []
        scanner = Scanner([*stops, *ends, *calls])
        trim = self._request.raw is None and self._language.template.adds_space
        for piece in self._free_text(scanner, text, limit=self._pen.left + 1):
            piece, trim = piece.removeprefix(" ") if trim else piece, False
            yield from self._show(piece)
        if self._tools and scanner.found in calls:
            self._call(trigger, scanner.held)

    def _free_text(
        self, scanner: Scanner, text: str, *, limit: int, banned: set[int] | None = None
    ) -> Iterator[str]:
        """Unguided text, until the scanner finds a marker or `limit` tokens are written."""
        pen = self._pen
        end = pen.count + limit
        try:
            while True:
                if piece := scanner.push(text):
                    yield piece
                if scanner.found or pen.count >= end:
                    break
                token = pen.sample(banned=banned or ())
                text = self._shown(token, scanner)
        except Ended:
            yield scanner.held
            raise
        if not scanner.found:
            yield scanner.held

    def _shown(self, token: int, scanner: Scanner | None = None) -> str:
        """Write a token. A special one has no text, unless it is being looked for."""
        piece = self._pen.write(token)
        hidden = self._vocabulary.is_special(token) and not (scanner and scanner.wants(piece))
        return "" if hidden else piece

    def _guided(self, output: Constraint) -> Pieces:
        matchers, close = self._language.matchers, self._request.settings.close
        if isinstance(output, JsonSchema):
            grammar = JsonGrammar.around(f"ws {output.grammar.start}", [output.grammar])
            matcher = matchers.for_json(grammar)
        else:
            matcher = matchers.for_text(output.lark)
        writer = GuidedWriter(self._pen, matcher, self._faults)
        # What may yet be taken back isn't shown.
        streams = output.complete and not close
        try:
            for piece in writer.write():
                if streams:
                    yield from self._show(piece)
        except Ended as end:
            if end.finish != "length":
                raise
            if not close or (paths := writer.close()) is None:
                yield from self._show(writer.text[len(self.text) :])
                raise self._out_of_tokens("the value was whole", self.text) from None
            self.finish, self.closed_paths = "closed", paths
        else:
            self.finish, self.closed_paths = "stop", {}
        self.value = output.parse(writer.text, self._pen.cancel)
        yield from self._show(writer.text[len(self.text) :])

    def _show(self, piece: str) -> Pieces:
        if piece:
            self.text += piece
            yield Text(piece)

    def _call(self, trigger: str, beyond: str) -> bool:
        """Write the calls that `trigger` began, and say whether there were any."""
        pen, start = self._pen, self._pen.count
        try:
            if self._request.settings.guide_calls:
                self._write_guided_calls(trigger, beyond)
            else:
                while True:
                    pen.write(pen.sample())
            finish: Finish = "stop"
        except Ended as end:
            if end.finish == "cancelled":
                raise
            finish = end.finish
        text = trigger + beyond + self._vocabulary.decode(pen.since(start))
        reading = (self._dialect, text, self._tools, len(self._prompt.ids), pen.cancel)
        if finish == "length":
            self.calls = whole_calls(*reading)
            raise self._out_of_tokens("its tool calls were whole", text)
        self.calls = read_calls(*reading)
        return bool(self.calls)

    def _write_guided_calls(self, trigger: str, beyond: str) -> None:
        dialect = self._dialect
        grammar = call_grammar(
            dialect,
            self._vocabulary,
            self._tools,
            unwritten=dialect.opener.removeprefix(trigger) if dialect.anywhere else "",
            optional=not self._must_call,
        )
        matcher = self._language.matchers.for_json(grammar)
        matcher.position = matcher.position.after(trigger.encode()) or matcher.position
        matcher.accept(matcher.encode(beyond.encode()))
        for _ in GuidedWriter(self._pen, matcher, self._faults).write():
            pass

    def _out_of_tokens(self, goal: str, text: str) -> LengthError:
        self.finish = "length"
        limit, most = self._request.settings.max_tokens, self._pen.count + self._pen.left
        advice = "Raise max_tokens" if limit == most else "Set a larger window"
        if self.reasoning:
            advice += ", or lower the thinking budget"
        return LengthError.of(f"after {most:,} tokens, before {goal}. {advice}.", text)
