"""OGA as its own examples use it, with every default. It is here only to be timed against."""

import json
from pathlib import Path
from typing import Any

from kvchat.core.errors import SetupError
from kvchat.runtime.oga.runtime import og  # type: ignore[attr-defined]  # with telemetry off


class PlainOga:
    def __init__(self, folder: Path) -> None:
        try:
            self._model = og.Model(str(folder))
        except RuntimeError as error:
            raise SetupError(f"OGA can't load the model in {folder}: {error}") from None
        self._generators: dict[str, Any] = {}

    def reply(self, chat: str, new_tokens: list[int], most: int, schema: Any = None) -> list[int]:
        """Append to the chat's own generator, and decode greedily."""
        if chat not in self._generators:
            params = og.GeneratorParams(self._model)
            params.set_search_options(do_sample=False)
            if schema is not None:
                params.set_guidance("json_schema", json.dumps(schema))
            self._generators[chat] = og.Generator(self._model, params)
        generator = self._generators[chat]
        generator.append_tokens(new_tokens)
        written: list[int] = []
        while len(written) < most and not generator.is_done():
            generator.generate_next_token()
            written.append(int(generator.get_next_tokens()[0]))
        if schema is not None:  # Its guidance is fixed for life, so it can serve no other turn.
            del self._generators[chat]
        return written
