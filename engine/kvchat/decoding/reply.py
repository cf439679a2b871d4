"""The course of a reply: thinking, if any; then free text, a guided value or tool calls."""

from collections.abc import Callable, Collection
from dataclasses import replace

from kvchat.constraints import Constraint, JsonSchema
from kvchat.constraints.json_grammar import JsonGrammar
from kvchat.core.errors import DeadlineError, LengthError, OutputError
from kvchat.core.events import Event, Finish, Reasoning, Reply, Text
from kvchat.core.request import ATTEMPTS, Request
from kvchat.decoding.calls import call_grammar, read_calls, whole_calls
from kvchat.decoding.decoder import Decoder, Ended, TextModel
from kvchat.decoding.guided import GuidedWriter
from kvchat.decoding.scanner import Scanner
from kvchat.prompt.window import Prompt

_ROOM_FOR_A_VALUE = 256  # tokens
_MAX_BLANK_TOKENS = 3


class ReplyWriter:
    def __init__(
        self,
        model: TextModel,
        decoder: Decoder,
        request: Request,
        prompt: Prompt,
        emit: Callable[[Event], None],
    ) -> None:
        self.cut_short: LengthError | None = None
        """Set if the tokens ran out in a value or a call. The reply so far is still of use."""
        self._outcome = Reply(call_refused=False)
        self._text = self._reasoning = ""
        self._emit = emit
        self._faults = list(request.faults)
        self._model, self._decoder, self._request, self._prompt = model, decoder, request, prompt
        template = model.template
        self._vocabulary, self._dialect = template.vocabulary, template.dialect
        self._thinking = template.thinking if request.raw is None else None
        self._tools = request.callable_tools
        self._must_call = request.must_call

    @property
    def reply(self) -> Reply:
        """What has been written, without its figures."""
        return replace(self._outcome, text=self._text, reasoning=self._reasoning)

    async def write(self) -> None:
        try:
            if self._prompt.opens_thinking:
                await self._think()
            opener, text = await self._open(may_think=not self._prompt.opens_thinking)
            while self._thinking and opener in self._thinking.openers:
                await self._think(text)
                opener, text = await self._open(may_think=self._thinking_budget() > 0)
            await self._answer(opener, text)
            await self._decoder.run_prompt()
        except LengthError as error:
            self.cut_short = error
        except Ended as end:
            self._outcome = replace(self._outcome, finish=end.finish)
            if end.finish != "cancelled" and (self._request.output or self._must_call):
                self.cut_short = self._out_of_tokens("any output", "")

    async def _open(self, *, may_think: bool) -> tuple[str | None, str]:
        """Let the model show how it begins: which opener, if any, and the text beyond it.

        With no opener, the text is what was written while one still seemed possible.
        """
        decoder, thinking = self._decoder, self._thinking
        signs = self._signs_of_a_call()
        if thinking:
            others = [*(thinking.openers if may_think else ()), *filter(None, [thinking.answer])]
            signs |= {opener: opener for opener in others}
        blanks = _MAX_BLANK_TOKENS if thinking and not thinking.answer else 0
        text, start = "", decoder.count
        while signs or blanks:
            token = await decoder.sample()
            ahead = text + self._vocabulary.decode([token])
            if blanks and ahead.isspace():
                decoder.write(token)
                blanks, start = blanks - 1, decoder.count
                continue
            fitting = [sign for sign in signs if sign.startswith(ahead) or ahead.startswith(sign)]
            if not fitting or ahead == text:
                break
            text, blanks = text + decoder.write(token), 0
            if text.startswith(fitting[0]):
                opener = signs[fitting[0]]
                return opener, text[len(opener) :]
        if self._request.output or self._must_call or (thinking and thinking.answer):
            decoder.back_to(start)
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
        decoder, setting = self._decoder, self._request.settings.thinking
        total = decoder.count + decoder.left
        budget = total if setting is None or setting is True else int(setting)
        if self._request.output or self._must_call:  # Leave room for what was asked for.
            room = total - total // 2
            if setting is not None and setting is not True:
                room = min(room, _ROOM_FOR_A_VALUE)
            budget = min(budget, total - room)
        return budget - decoder.count

    async def _think(self, text: str = "") -> None:
        assert self._thinking is not None
        closer, budget = self._thinking.closer, self._thinking_budget()
        banned = self._model.stop_tokens if self._request.output or self._must_call else ()
        scanner = Scanner([closer])
        blank = "\n\n" if self._reasoning else ""

        def show(piece: str) -> None:
            """Whitespace at either end belongs to the tags, so it waits for more words."""
            nonlocal blank
            piece = blank + piece if self._reasoning else piece.lstrip()
            if shown := piece.rstrip():
                self._reasoning += shown
                self._emit(Reasoning(shown))
            blank = piece[len(shown) :]

        await self._free_text(scanner, text, show, limit=budget, banned=banned)
        if not scanner.found:
            self._decoder.write_markup(self._thinking.before_closer + closer)
        self._decoder.write_markup(self._thinking.resume)

    async def _answer(self, opener: str | None, text: str) -> None:
        """Write what follows the thinking, starting over if it fails before any of it is shown."""
        start = self._decoder.count
        while True:
            try:
                await self._attempt(opener, text)
                return
            except OutputError as error:
                if self._decoder.cancel.is_set():
                    raise Ended("cancelled") from None
                self._faults.append(error.path)
                attempts = len(self._faults)
                hopeless = self._text or isinstance(error, LengthError | DeadlineError)
                if hopeless or (self._tools and not self._request.settings.guide_calls):
                    raise
                if attempts >= ATTEMPTS:
                    raise error.after(attempts) from None
            self._decoder.back_to(start)

    async def _attempt(self, opener: str | None, text: str) -> None:
        decoder, dialect = self._decoder, self._dialect
        answer_opener = self._thinking.answer if self._thinking else ""
        if self._must_call and opener in (None, answer_opener):
            decoder.back_to(self._before(opener))
            opener = self._trigger(dialect.opener)
            decoder.write_markup(opener)
        refused: list[int] = []
        if opener and opener != answer_opener:
            start = self._before(opener + text)
            if self._tools and await self._call(opener, text):
                return
            # The model declined with an empty list, or may not call: the prompt still offers
            # tools then, for the cache's sake. It starts again, and with another token.
            self._outcome = replace(self._outcome, call_refused=not self._request.callable_tools)
            refused = decoder.written[start:][:1]
            decoder.back_to(start)
            self._tools, opener, text = (), None, ""
        if opener is None:
            decoder.write_markup(answer_opener)
        if self._request.output:
            await self._guided(self._request.output)
        else:
            await self._prose(
                self._shown(await decoder.sample(banned=refused)) if refused else text
            )

    def _before(self, text: str | None) -> int:
        """How many tokens had been written before this, the latest text."""
        written, count = self._decoder.written, self._decoder.count
        while count and len(self._vocabulary.decode(written[count:])) < len(text or ""):
            count -= 1
        return count

    async def _prose(self, text: str) -> None:
        dialect, stops = self._dialect, self._request.settings.stop
        trigger = self._trigger(dialect.opener)
        ends = [self._thinking.closer] if self._thinking and self._thinking.answer else []
        calls = [trigger] if self._request.tools and dialect.anywhere else []
        scanner = Scanner([*stops, *ends, *calls])
        trim = self._request.raw is None and self._model.template.adds_space

        def show(piece: str) -> None:
            nonlocal trim
            self._show(piece.removeprefix(" ") if trim else piece)
            trim = trim and not piece

        await self._free_text(scanner, text, show, limit=self._decoder.left + 1)
        if scanner.found in calls and not self._tools:
            self._outcome = replace(self._outcome, call_refused=True)
        if self._tools and scanner.found in calls:
            await self._call(trigger, scanner.held)

    async def _free_text(
        self,
        scanner: Scanner,
        text: str,
        show: Callable[[str], None],
        *,
        limit: int,
        banned: Collection[int] = (),
    ) -> None:
        """Unguided text, until the scanner finds a marker or `limit` tokens are written."""
        decoder = self._decoder
        end = decoder.count + limit
        try:
            while True:
                show(scanner.push(text))
                if scanner.found or decoder.count >= end:
                    break
                token = await decoder.sample(banned=banned)
                text = self._shown(token, scanner)
        except Ended:
            show(scanner.held)
            raise
        if not scanner.found:
            show(scanner.held)

    def _shown(self, token: int, scanner: Scanner | None = None) -> str:
        """Write a token. A special one has no text, unless it is being looked for."""
        piece = self._decoder.write(token)
        hidden = self._vocabulary.is_special(token) and not (scanner and scanner.wants(piece))
        return "" if hidden else piece

    async def _guided(self, output: Constraint) -> None:
        matchers, close = self._model.matchers, self._request.settings.close
        if isinstance(output, JsonSchema):
            grammar = JsonGrammar.around(f"ws {output.grammar.start}", [output.grammar])
            matcher = matchers.for_json(grammar)
        else:
            matcher = matchers.for_text(output.lark)
        writer = GuidedWriter(self._decoder, matcher, self._faults)
        outcome = self._outcome
        # What may yet be taken back isn't shown.
        streams = output.complete and not close
        try:
            await writer.write(self._show if streams else None)
        except Ended as end:
            if end.finish != "length":
                raise
            if not close or (paths := writer.close()) is None:
                self._show(writer.text[len(self._text) :])
                raise self._out_of_tokens("the value was whole", self._text) from None
            outcome = replace(outcome, finish="closed", closed_paths=paths)
        self._outcome = replace(outcome, value=output.parse(writer.text, self._decoder.cancel))
        self._show(writer.text[len(self._text) :])

    def _show(self, piece: str) -> None:
        if piece:
            self._text += piece
            self._emit(Text(piece))

    async def _call(self, trigger: str, beyond: str) -> bool:
        """Write the calls that `trigger` began, and say whether there were any."""
        decoder, start = self._decoder, self._decoder.count
        try:
            if self._request.settings.guide_calls:
                await self._write_guided_calls(trigger, beyond)
            else:
                while True:
                    decoder.write(await decoder.sample())
            finish: Finish = "stop"
        except Ended as end:
            if end.finish == "cancelled":
                raise
            finish = end.finish
        text = trigger + beyond + self._vocabulary.decode(decoder.since(start))
        reading = (self._dialect, text, self._tools, len(self._prompt.ids), decoder.cancel)
        if finish == "length":
            self._outcome = replace(self._outcome, tool_calls=whole_calls(*reading))
            raise self._out_of_tokens("its tool calls were whole", text)
        self._outcome = replace(self._outcome, tool_calls=read_calls(*reading))
        return bool(self._outcome.tool_calls)

    async def _write_guided_calls(self, trigger: str, beyond: str) -> None:
        dialect = self._dialect
        grammar = call_grammar(
            dialect,
            self._vocabulary,
            self._tools,
            unwritten=dialect.opener.removeprefix(trigger) if dialect.anywhere else "",
            optional=not self._must_call,
        )
        matcher = self._model.matchers.for_json(grammar)
        matcher.position = matcher.position.after(trigger.encode()) or matcher.position
        matcher.accept(matcher.encode(beyond.encode()))
        await GuidedWriter(self._decoder, matcher, self._faults).write()

    def _out_of_tokens(self, goal: str, text: str) -> LengthError:
        self._outcome = replace(self._outcome, finish="length")
        limit, most = self._request.settings.max_tokens, self._decoder.count + self._decoder.left
        advice = "Raise max_tokens" if limit == most else "Set a larger window"
        if self._reasoning:
            advice += ", or lower the thinking budget"
        return LengthError.of(f"after {most:,} tokens, before {goal}. {advice}.", text)
