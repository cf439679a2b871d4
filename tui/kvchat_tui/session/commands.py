"""Slash commands. Each is a function, and its docstring is its help."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from kvchat import InputError, Settings
from kvchat.chat.export import export
from kvchat.constraints import OutputSpec
from kvchat.core.errors import suggest
from kvchat.core.files import parse_json, read_json, read_text
from kvchat.core.settings import parse_setting
from kvchat_tui.session import attachments, figures
from kvchat_tui.session.session import Session

_LISTED_CHATS = 30


@dataclass(frozen=True)
class Command:
    name: str
    arguments: str
    """In brackets if they may be left out."""
    run: Callable[[Session, str], None]

    @property
    def usage(self) -> str:
        return f"/{self.name} {self.arguments}".rstrip()

    @property
    def help(self) -> str:
        return self.run.__doc__ or ""

    @property
    def needs_arguments(self) -> bool:
        return self.arguments[:1].isalpha()


def split(line: str) -> tuple[str, str] | None:
    """A command's name and arguments. `/usr/bin is…` and `//like this` are not commands."""
    match = re.fullmatch(r"/([A-Za-z]+)(?:\s+(.*))?", line.rstrip(), re.DOTALL)
    return match and (match[1].lower(), match[2] or "")


def handle(session: Session, line: str) -> None:
    """Do what a line asks, be it a command or a question."""
    if not (parts := split(line)):
        session.send(line[1:] if re.match(r"//[A-Za-z]+(\s|$)", line) else line)
        return
    name, arguments = parts
    if not (command := COMMANDS.get("quit" if name == "exit" else name)):
        raise InputError(f"There is no command /{name}. {suggest(name, COMMANDS)}")
    if (arguments and not command.arguments) or (command.needs_arguments and not arguments):
        raise InputError(f"Usage: {command.usage}")
    command.run(session, arguments)


def _retry(session: Session, _: str) -> None:
    """Answer the last question again."""
    session.retry()


def _edit(session: Session, arguments: str) -> None:
    """Ask turn N differently. Later turns go."""
    number, *text = re.split(r"\s", arguments, maxsplit=1)
    index = _index(session, number)
    if not text:
        raise InputError("Usage: /edit N TEXT")
    session.send(text[0], at=index)


def _undo(session: Session, _: str) -> None:
    """Take back the last turn."""
    session.undo()


def _fork(session: Session, number: str) -> None:
    """Go on in a copy of this chat, up to turn N."""
    session.fork(_index(session, number) + 1)
    session.front.say(f"Now in {session.conversation.title}. The original is unchanged.")


def _copy(session: Session, number: str) -> None:
    """Copy the last reply, or that of turn N."""
    session.front.copy(session.turn(_index(session, number)).answer)


def _new(session: Session, _: str) -> None:
    """Start a new chat."""
    session.new()


def _chats(session: Session, words: str) -> None:
    """List saved chats, or search them."""
    found = session.store.search(words)
    rows = [f"{chat.id[:8]}  {chat.changed:%Y-%m-%d %H:%M}  {chat.title}" for chat in found]
    if len(rows) > _LISTED_CHATS:
        rows[_LISTED_CHATS:] = [f"and {len(rows) - _LISTED_CHATS:,} more"]
    session.front.say("\n".join(rows) or "No saved chat was found.")


def _resume(session: Session, name: str) -> None:
    """Open a saved chat, by its id or title."""
    session.resume(session.store.find(name))


def _rename(session: Session, title: str) -> None:
    """Give this chat a title."""
    session.rename(session.conversation.id, title)


def _delete(session: Session, name: str) -> None:
    """Delete this chat or another, with its snapshots."""
    chat_id = session.store.find(name) if name else session.conversation.id
    titles = {chat.id: chat.title for chat in session.store.search()}
    titles.setdefault(chat_id, "This chat")  # It has no file, but may have snapshots.
    if session.front.confirm("Delete this chat and its snapshots?", titles[chat_id]):
        session.delete(chat_id)
        session.front.say(f"Deleted {titles[chat_id]}")


def _export(session: Session, name: str) -> None:
    """Write Markdown (.md) or a scenario (.json)."""
    tools = [tool.spec for tool in session.toolbox.active(session.conversation.setup)]
    export(session.conversation, path := attachments.expand(name), tools)
    session.front.say(f"Wrote {path.absolute()}")


def _model(session: Session, name: str) -> None:
    """Show the model, or load another."""
    if name:
        session.cache = None
        session.slot.load(name.strip('"'))
    else:
        session.front.say(str(session.slot.loaded or "No model is loaded yet."))


def _system(session: Session, text: str) -> None:
    """Show or set the system text."""
    if text:
        session.set_up(system=None if text.lower() == "off" else text)
    system = session.conversation.setup.system
    session.front.say(f"System text: {system}" if system else "There is no system text.")


def _set(session: Session, text: str) -> None:
    """Show or change settings. KEY= resets one."""
    settings = dict(session.conversation.setup.settings)
    for pair in re.split(r"\s+(?=[\w-]+=)", text) if text else ():
        # `temperature 0.7` means the same.
        name, value = parse_setting(re.sub(r"^([\w-]+)\s*[=\s]\s*", r"\1=", pair))
        settings[name] = value
        if value == "" and name in Settings.model_fields:
            del settings[name]
    Settings.merged(settings)
    session.set_up(settings=settings)
    pairs = figures.settings(settings)
    session.front.say(f"Settings: {pairs}" if pairs else "Every setting has its default.")


def _schema(session: Session, source: str) -> None:
    """Hold replies to a JSON Schema."""
    inline = source.startswith("{")
    schema = parse_json(source, "The schema") if inline else read_json(attachments.expand(source))
    _hold(session, OutputSpec("json_schema", schema))


def _regex(session: Session, pattern: str) -> None:
    """Hold replies to a regular expression."""
    _hold(session, OutputSpec("regex", pattern))


def _choice(session: Session, options: str) -> None:
    """Hold replies to one of these."""
    _hold(session, OutputSpec("choice", [option.strip() for option in options.split("|")]))


def _grammar(session: Session, source: str) -> None:
    """Hold replies to a Lark grammar."""
    inline = re.match(r"start\s*:", source)
    _hold(
        session, OutputSpec("grammar", source if inline else read_text(attachments.expand(source)))
    )


def _free(session: Session, _: str) -> None:
    """Let replies be free text again."""
    session.set_up(output=None)
    session.front.say("Replies are free text.")


def _tools(session: Session, text: str) -> None:
    """List tools, or switch them."""
    setup = session.conversation.setup
    if text:
        state, *names = text.split()
        known = {tool.spec.name: on for tool, on in session.toolbox.states(setup)}
        if state.lower() not in ("on", "off"):
            raise InputError(f"Usage: {COMMANDS['tools'].usage}")
        for name in set(names) - set(known):
            raise InputError(f"There is no tool '{name}'. {suggest(name, known)}")
        changed = dict.fromkeys(names or known, state.lower() == "on")
        session.set_up(switched=known | changed, builtin_tools=False)
    rows = [
        f"{'on ' if on else 'off'}  {tool.spec.name}: {' '.join(tool.spec.description.split()):.80}"
        for tool, on in session.toolbox.states(session.conversation.setup)
    ]
    session.front.say("\n".join(rows))


def _cache(session: Session, _: str) -> None:
    """Say what is warm, and why the last miss happened."""
    chat, state = session.conversation, session.cache
    lines = [figures.last_miss(chat.turns) or "No miss has been reported in this chat."]
    if state:
        warm = state.warm_chats.get(chat.id, 0)
        lines.insert(0, f"{warm:,} tokens of this chat are warm. Memory: {figures.memory(state)}.")
    session.front.say("\n".join(lines))


def _help(session: Session, _: str) -> None:
    """List the commands."""
    rows = [f"{command.usage:26}{command.help}" for command in COMMANDS.values()]
    session.front.say("\n".join([*rows, f"{'@PATH':26}Attach a file or an image."]))


def _quit(session: Session, _: str) -> None:
    """Leave. The chat is saved."""
    session.front.leave()


def _index(session: Session, number: str) -> int:
    """Of the turn with this number, or of the last."""
    if number and not re.fullmatch(r"[0-9]{1,9}", number):
        raise InputError(f"'{number}' is not the number of a turn.")
    index = (int(number) if number else len(session.conversation.turns)) - 1
    session.turn(index)
    return index


def _hold(session: Session, output: OutputSpec) -> None:
    output.constraint()
    session.set_up(output=output)
    session.front.say(f"Replies are held to this {output.label}, until /free.")


COMMANDS = {
    command.name: command
    for command in (
        Command("retry", "", _retry),
        Command("edit", "N TEXT", _edit),
        Command("undo", "", _undo),
        Command("fork", "[N]", _fork),
        Command("copy", "[N]", _copy),
        Command("new", "", _new),
        Command("chats", "[WORDS]", _chats),
        Command("resume", "CHAT", _resume),
        Command("rename", "TITLE", _rename),
        Command("delete", "[CHAT]", _delete),
        Command("export", "FILE", _export),
        Command("model", "[MODEL]", _model),
        Command("system", "[TEXT|off]", _system),
        Command("set", "[KEY=VALUE...]", _set),
        Command("schema", "FILE|JSON", _schema),
        Command("regex", "PATTERN", _regex),
        Command("choice", "A|B|C", _choice),
        Command("grammar", "FILE|LARK", _grammar),
        Command("free", "", _free),
        Command("tools", "[on|off [NAME...]]", _tools),
        Command("cache", "", _cache),
        Command("help", "", _help),
        Command("quit", "", _quit),
    )
}
