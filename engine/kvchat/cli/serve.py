"""`kvchat serve`: the model behind OpenAI's API."""

import socket
from contextlib import suppress
from typing import Annotated, Any

from typer import Option

import kvchat
from kvchat.cli import flags
from kvchat.cli.app import choosing, command
from kvchat.cli.choices import Choices
from kvchat.cli.console import progress_bar, tell
from kvchat.core.errors import InputError, missing_extra
from kvchat.core.options import DEFAULT_MODEL


@command("kvchat serve -m HuggingFaceTB/SmolLM2-360M-Instruct --port 8000")
@choosing(flags.REPLYING)
def serve(
    choices: Choices,
    model: flags.Model = None,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Any address but loopback needs --api-key.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 picks a free one.")] = 8000,
    api_key: Annotated[
        list[str] | None,
        Option(
            metavar="KEY",
            envvar="KVCHAT_SERVE_KEY",
            help="What clients must send. Repeatable: each key has a cache of its own.",
        ),
    ] = None,
    alias: Annotated[
        list[str] | None, Option(metavar="NAME", help="Another name for the model. Repeatable.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="Another name for this machine. Repeatable.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, Option(metavar="URL", help="A web page that may call. Repeatable.")
    ] = None,
    queue: Annotated[int, Option(min=0, metavar="N", help="Hold at most N + 1 requests.")] = 64,
) -> None:
    """Serve a model through an OpenAI-compatible API."""
    try:
        from kvchat.server.app import create_app
        from kvchat.server.listening import is_public, listen, url_of, web_server
    except ImportError:
        raise missing_extra("server", "kvchat serve") from None
    from kvchat.protocol.openai import check_key
    from kvchat.server.policy import Policy

    keys = tuple(api_key or ())
    if "" in keys:
        raise InputError("--api-key is empty.")
    check_key("".join(keys))
    with listen(host, port, has_key=bool(keys)) as listener:
        public = is_public(listener)
        policy = Policy(
            api_keys=keys,
            hosts=(host, *(allow_host or ()), *([socket.gethostname()] if public else ())),
            origins=tuple(origin.rstrip("/").lower() for origin in allow_origin or ()),
            public=public,
            aliases=(model or "", *(alias or ())),
            queue=queue,
            settings=kvchat.Settings.merged(choices.settings),
        )
        with _start_worker(model, choices.options) as backend:
            _try_out(backend, policy.settings)
            server = web_server(create_app(backend, policy))
            tell(backend.info)
            print(f"Serving at {url_of(listener)}", flush=True)
            with suppress(KeyboardInterrupt):
                server.run([listener])


def _start_worker(model: str | None, options: dict[str, Any]) -> "kvchat.Worker":
    with progress_bar() as bar:
        return kvchat.Worker(model or DEFAULT_MODEL, on_progress=bar.show, **options)


def _try_out(worker: "kvchat.Worker", settings: "kvchat.Settings") -> None:
    """A setting that the model can't meet then fails here, and not for every client."""
    from kvchat.core.events import final_reply

    brief = settings.updated(max_tokens=1, min_tokens=0, cache=False)
    final_reply(worker.generate(kvchat.Request(raw="Hi", settings=brief)))
