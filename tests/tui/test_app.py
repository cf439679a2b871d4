import threading
from dataclasses import replace

import PIL.Image
import psutil
from textual import events
from textual.events import Paste

from kvchat import (
    Done,
    Message,
    ModelInfo,
    Progress,
    Reasoning,
    Reply,
    SetupError,
    Text,
    Tool,
    ToolCall,
    Turn,
    TurnError,
    Worker,
)
from kvchat.chat.conversation import Conversation, Setup
from kvchat.chat.saved import ChatStore
from kvchat.core.events import Explanation
from support import SMALL
from support.chatting import HOLD, NASTY, Puppet, Recorder, running


def give_tool(ui, function):
    ui.session.toolbox._served = [Tool.of(function, needs_approval=True)]


async def test_one_can_type_and_send_while_the_model_downloads():
    ready = threading.Event()

    def slowly(model, on_progress):
        on_progress(Progress("download", 2**20, 4 * 2**20))
        ready.wait(20)
        return Puppet()

    async with running(open_backend=slowly) as ui:
        await ui.until("1 MB of 4 MB")
        await ui.press("a", "ctrl+j", "b", "shift+enter", "c", "enter")
        ready.set()
        await ui.until("first token 50 ms · 20 tok/s · reused 60 of 100")
        await ui.until("60 reused  40 prefilled  11 reply  889 free")
        assert ui.typed == ["a\nb\nc"]


async def test_a_model_that_fails_to_load_can_be_replaced():
    def open_backend(model, on_progress):
        if model != "good":
            raise SetupError("No such model.")
        return Puppet()

    async with running(open_backend=open_backend) as ui:
        await ui.until("No such model.")
        await ui.send("/model good", "hi")
        assert ui.typed == ["hi"]


async def test_escape_keeps_the_partial_reply_and_returns_what_was_waiting():
    async with running(Puppet(["Once **upon**", HOLD])) as ui:
        await ui.enter("a tale")
        await ui.until("Once upon")
        await ui.enter("another")
        await ui.until("Next: another")
        await ui.press("escape")
        await ui.until("stopped")
        assert ui.session.conversation.turns[0].answer == "Once **upon**"
        assert (ui.typed, ui.composer.text) == (["a tale"], "another")


async def test_pasting_history_and_completion(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    PIL.Image.new("RGB", (40, 20), "red").save("photo.jpg")
    async with running() as ui:
        ui.app.post_message(events.Paste("one\r\ntwo\rthree"))
        await ui.until(lambda: ui.composer.text == "one\ntwo\nthree")
        await ui.until("~4 draft")
        await ui.press("enter", "x", "up")
        assert ui.composer.text == "one\ntwo\nthree"
        await ui.press("down")
        assert ui.composer.text == "x"
        await ui.press("ctrl+c", "/", "s", "y", "tab")
        assert ui.composer.text == "/system "
        await ui.press("ctrl+c", "@", "p", "tab")
        await ui.until("photo.jpg 40×20")
        assert "▀▀▀" in ui.screen
        await ui.press("enter")
        await ui.until("photo.jpg, 40×20")


async def test_retry_copy_edit_fork_and_undo():
    async with running(Puppet(["A"], ["B"], ["B again"])) as ui:
        await ui.send("one", "two")
        await ui.press("ctrl+r")
        await ui.until(lambda: "B again" in ui.screen and not ui.app.bridge.busy)
        await ui.press("shift+tab", "c")
        assert ui.app.clipboard == "B again"
        await ui.press("up", "e")
        await ui.until("Replaces turn 2")
        await ui.press("!", "enter")
        await ui.until(lambda: ui.typed == ["one", "two!"] and not ui.app.bridge.busy)
        await ui.press("ctrl+up", "home", "f")
        await ui.until(lambda: ui.typed == ["one"] and not ui.app.bridge.busy)
        assert sorted(chat.turns for chat in ChatStore().search()) == [1, 2]
        await ui.send("/undo")
        await ui.until(lambda: ui.composer.text == "one")
        assert ui.typed == []


async def test_thinking_and_calls_fold_and_a_call_needs_approval():
    launched = []

    def launch(site: str):
        launched.append(site)
        return "line one\n" * 20 + "liftoff"

    call = ToolCall("launch", {"site": "Kiruna"}, "1")
    puppet = Puppet([call], ["Refused."], [Reasoning("pondering"), call], ["Gone."])
    async with running(puppet, size=(80, 50)) as ui:
        give_tool(ui, launch)
        await ui.enter("go")
        await ui.until("Run launch?")
        await ui.press("y", "enter")  # As someone would who was typing on.
        await ui.until("Refused.")
        assert launched == []
        await ui.enter("go on")
        await ui.until("Run launch?")
        await ui.press("ctrl+y")
        await ui.until(lambda: "Gone." in ui.screen and not ui.app.bridge.busy)
        assert launched == ["Kiruna"]
        assert "pondering" not in ui.screen and "liftoff" not in ui.screen
        await ui.press("shift+tab", "up", "enter", "up", "enter")
        await ui.until(lambda: "pondering" in ui.screen and "liftoff" in ui.screen)


async def test_markup_and_escape_codes_are_shown_as_text():
    def echo(text: str):
        return text

    puppet = Puppet([ToolCall("echo", {"text": NASTY}, "1")], [NASTY], [TurnError(NASTY)])
    async with running(puppet, size=(160, 40)) as ui:
        give_tool(ui, echo)
        ui.app.action_run(NASTY)
        await ui.until("Run echo?")
        await ui.press("ctrl+y")
        await ui.until(lambda: not ui.app.bridge.busy)
        await ui.send("fail")
        # The title, sidebar, question, result, reply and error.
        await ui.until(lambda: ui.screen.count("[/x] a[0] [b + ␛[2J") >= 6)
        assert "\x1b" not in ui.screen
        assert ui.composer.text == "fail"


async def test_the_sidebar_searches_opens_renames_and_deletes():
    Recorder(Puppet())("apples", "/new", "pears")
    async with running() as ui:
        await ui.press("f2")
        await ui.until("apples")
        await ui.press("slash", "a", "p")
        await ui.until(lambda: "pears" not in ui.screen)
        await ui.press("down", "r", "Z", "enter")
        await ui.until(lambda: ChatStore().search()[1].title == "Z")
        await ui.press("enter")
        await ui.until("re: apples")
        await ui.press("ctrl+n")
        await ui.until("New chat")
        await ui.press("f2", "d")
        await ui.until("Delete this chat")
        await ui.press("left", "enter")
        await ui.until(lambda: [chat.title for chat in ChatStore().search()] == ["pears"])


async def test_help_the_palette_and_the_cache_panel():
    puppet = Puppet(cache="rewind", explanation=Explanation("message 2 changed"))
    async with running(puppet) as ui:
        await ui.send("one")
        puppet.figures["dropped_turns"] = 1
        await ui.send("two")
        await ui.until("↑ 1 earlier turn dropped")
        await ui.press("f3")
        await ui.until("Turn 2: message 2 changed.")
        assert "60%" in ui.screen
        await ui.press("f1")
        await ui.until("Walk through the messages")
        await ui.press("escape", "ctrl+p", *"them")
        await ui.until(lambda: "dark and light" in ui.screen and "Show or hide" not in ui.screen)
        await ui.press("enter")
        await ui.until(lambda: ui.app.theme == "light")


async def test_what_an_endpoint_does_not_report_is_left_out():
    class Server(Puppet):
        info = ModelInfo("far", "http://127.0.0.1/v1")

        def generate(self, request, cancel):
            yield from (Text("Hello."), Done(Reply("Hello.", ttft_ms=7)))

    async with running(Server(), size=(150, 30), remote=True) as ui:
        await ui.send("hi")
        await ui.until("first token 7 ms")
        assert not any(word in ui.screen for word in ("None ·", "reused", "free", "tok/s"))
        assert ui.session.conversation.setup.model is None


async def test_the_mouse_selects_and_folds_and_no_size_is_too_small():
    async with running(Puppet([Reasoning("pondering"), "Hello world"])) as ui:
        await ui.send("hi")
        await ui.until("tok/s")
        transcript = ui.app.main.transcript
        await ui.pilot.click(transcript, (5, 3))
        await ui.until("pondering")
        await ui.pilot.mouse_down(transcript, (3, 6))
        await ui.pilot.hover(transcript, (7, 6))
        await ui.pilot.mouse_up(transcript, (7, 6))
        await ui.press("ctrl+c")
        assert ui.app.clipboard == "Hello"
        for size in ((10, 4), (40, 9), (200, 60)):
            await ui.pilot.resize_terminal(*size)
            await ui.press("f3", "pageup")
        await ui.until("Hello world")


async def test_a_long_chat_paints_only_what_is_in_view():
    turns = (Turn(f"q{n}.", (Message("user"), Message("assistant", f"a{n}."))) for n in range(500))
    chat = replace(Conversation(), turns=tuple(turns))
    ChatStore().log(chat.id).save(chat)
    async with running(resume=chat.id) as ui:
        await ui.until("a499.")
        await ui.press("pageup")
        assert "a499." not in ui.screen
        await ui.press("shift+tab", "home")
        await ui.until("a0.")
        await ui.press("escape")
        await ui.until("a499.")
        assert len(ui.app.main.transcript._painted) < 100


async def test_a_real_model_is_killed_in_mid_reply_and_the_chat_goes_on():
    def open_backend(model, on_progress):
        return Worker(SMALL, on_progress=on_progress, threads=1)

    settings = {"temperature": 0, "max_tokens": 16}
    async with running(open_backend=open_backend, defaults=Setup(settings=settings)) as ui:
        await ui.send("What is the capital of France?")
        await ui.until(lambda: "Paris" in ui.screen)
        ui.composer.write("Hello there")
        await ui.until("  2 draft")
        await ui.send("/set min_tokens=3000 max_tokens=3000")
        await ui.enter("Tell a long tale.")
        await ui.until(lambda: ui.session.live and ui.session.live.turn.answer)
        psutil.Process(ui.session.slot.backend.pid).kill()
        await ui.until("restarted")
        await ui.send("/set min_tokens= max_tokens=4", "Thanks.")
        first, broken, last = ui.session.conversation.turns
        assert "Paris" in first.answer and broken.answer and broken.stopped
        assert last.figures.cache == "disk"
        child = ui.session.slot.backend.pid
    assert not psutil.pid_exists(child)


async def test_a_long_paste_is_folded_in_the_composer_and_sent_whole():
    text = "".join(f"{number} " for number in range(40_000))
    async with running() as ui:
        ui.app.post_message(Paste(text))
        await ui.until(lambda: ui.composer.text)
        assert len(ui.composer.text) < 2000
        await ui.press("x", "enter")
        await ui.until(lambda: ui.typed == [text + "x"])
