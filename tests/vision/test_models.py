"""The real SmolVLM on both paths: kvchat's feature table, and OGA's own processor."""

import shutil
from dataclasses import replace

import numpy as np
import PIL.Image
import PIL.ImageDraw
import pytest

from kvchat import Chat, Engine, Image
from kvchat.chat.chat import user_message
from kvchat.core.errors import InputError, TurnError
from kvchat.core.request import Request
from kvchat.decoding.drafts.lookup import Lookup
from kvchat.decoding.stepper import Stepper
from kvchat.prompt.window import WindowFitter
from kvchat.runtime.base import run_alone
from kvchat.runtime.vision import FIRST_IMAGE_ID
from support.vision import IMAGE_ID, VLM, checkpoint_folder, square, word

COLOUR = "What colour is the square?"
READ = "What is written here?"


def chat_with(engine, **settings):
    return Chat(engine, **{"temperature": 0, "max_tokens": 10, "window": 1024} | settings)


def prompt_for(engine, *messages):
    return WindowFitter(engine.template).fit(Request(messages=messages), 1024).ids


@pytest.fixture
def encodings(table, monkeypatch):
    """Grows by one each time that the image encoder runs."""
    runs, encoder = [], table.runtime.vision._encoder
    real = encoder.run
    monkeypatch.setattr(encoder, "run", lambda *given: runs.append(1) or real(*given))
    return runs


def test_tokens_and_logits_match_transformers_on_both_paths(table, gemma):
    import torch
    import transformers

    folder, picture = checkpoint_folder(), word("HARBOR")
    content = [{"type": "image"}, {"type": "text", "text": READ}]
    processor = transformers.AutoProcessor.from_pretrained(folder)
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    inputs = processor(text=text, images=[picture], do_image_splitting=False, return_tensors="pt")
    # Its processor enlarges a picture and shrinks it again, so the pixels are given directly.
    levels = torch.tensor(np.array(picture)).permute(2, 0, 1)
    inputs["pixel_values"] = (levels / 127.5 - 1)[None, None]
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        expected = model(**inputs).logits[0, -1].numpy()

    def logits(engine):
        ids = prompt_for(engine, user_message(READ, images=[picture]))
        return run_alone(Stepper(engine.runtime.open(256), ids, limit=256).logits())

    assert np.abs(logits(gemma) - expected).max() < 1e-3
    with Engine(VLM, precision="fp32", disable="snapshots") as plain:
        assert np.abs(logits(plain) - expected).max() < 1e-3
    shutil.rmtree(plain.info.tokenizer_file.parent, ignore_errors=True)
    for engine in (table, gemma):
        reply = chat_with(engine).ask(READ, images=[picture])
        assert list(reply.prompt_ids) == inputs["input_ids"][0].tolist()
        assert "harbor" in reply.text.lower()


@pytest.mark.parametrize("size", [(900, 400), (513, 1400), (3000, 2000), (1024, 1024)])
def test_a_large_picture_has_the_tiles_and_tokens_that_transformers_gives(table, size):
    import transformers

    picture, vision = word("HARBOR").resize(size), table.runtime.vision
    processor = transformers.AutoProcessor.from_pretrained(checkpoint_folder(), backend="pil")
    edge = {"longest_edge": min(-(-max(size) // 512) * 512, 2048)}
    theirs = processor(text="<image>", images=[picture], size=edge, return_tensors="np")
    image = Image.open(picture)
    assert vision.spell(image) == theirs["input_ids"][0].tolist()
    tiles = np.array(vision._tiles(image)).transpose(0, 3, 1, 2) / 127.5 - 1
    assert np.abs(tiles - theirs["pixel_values"][0]).max() < 0.01


def test_small_print_in_a_wide_picture_is_read(table):
    picture = PIL.Image.new("RGB", (2048, 512), "white")
    PIL.ImageDraw.Draw(picture).text((1100, 240), "Invoice 48213", "black", font_size=20)
    assert "48213" in chat_with(table, max_tokens=16).ask(READ, images=[picture]).text


@pytest.mark.parametrize("path", ["table", "gemma"])
def test_one_file_name_and_question_with_three_colours_gets_three_answers(path, request, tmp_path):
    engine, file = request.getfixturevalue(path), tmp_path / "square.png"
    for colour in ("red", "blue", "green"):
        square(colour).save(file)
        reply = chat_with(engine).ask(COLOUR, images=[file])
        assert colour in reply.text.lower()
        assert reply.reused_tokens <= reply.prompt_ids.index(IMAGE_ID)
    assert "the image is another one" in reply.cache_reason


def test_with_the_table_nothing_is_encoded_twice_or_rebuilt(table, encodings):
    chat = chat_with(table, exact=True, verify=True, repetition_penalty=1.1, chunk_size=50)
    first = chat.ask(COLOUR, images=[square("red")])
    retried = chat.retry()
    follow_up = chat.ask("Is it round?")
    second = chat.ask(COLOUR, images=[square("blue")])
    chat.system = "Be brief."
    edited = chat.retry()

    assert retried.text == first.text and retried.prefilled_tokens == 1
    assert follow_up.reused_tokens >= first.prompt_tokens
    assert second.reused_tokens >= follow_up.prompt_tokens
    assert edited.reused_tokens < 4
    assert len(encodings) == 2
    for reply in (first, retried, follow_up, second, edited):
        assert (reply.verification.rule, reply.verification.ok) == ("bits", True)


def test_after_a_restart_a_snapshot_spares_the_encoder(table, encodings, tmp_path):
    chat = chat_with(table, exact=True)
    chat.ask(COLOUR, images=[square("blue")])
    table.reopen_cache(tmp_path / "snapshots")
    assert chat.ask("Is it round?").cache == "disk"
    assert len(encodings) == 1
    table.reopen_cache(tmp_path / "snapshots")
    assert chat.retry(verify=True).verification.ok


def test_with_the_processor_text_keeps_the_cache_and_an_image_rebuilds_and_says_so(gemma):
    chat = chat_with(gemma, chunk_size=16)
    first = chat.ask(COLOUR, images=[square("red")])
    retried = chat.retry()
    follow_up = chat.ask("Is it round?")
    chat.undo()
    edited = chat.ask("Name its colour in one word.")
    assert retried.text == first.text and retried.prefilled_tokens == 1
    assert min(follow_up.reused_tokens, edited.reused_tokens) >= first.prompt_tokens

    (live,) = gemma.model.history().cache._live
    ids = [*live.tokens, 100]
    warm = live.feed(ids[-1:])[-1]
    cold = run_alone(Stepper(gemma.runtime.open(256), ids, limit=256).logits())
    assert np.abs(warm - cold).max() < 1e-3

    second = chat.ask(READ, images=[word("HARBOR")])
    assert "harbor" in second.text.lower()
    assert second.reused_tokens == 0
    assert second.cache_reason.startswith("rebuilt because OGA can neither add an image")


def test_a_chat_that_began_with_text_still_sees_a_later_image(gemma):
    chat = chat_with(gemma)
    assert chat.ask("Hello.").text
    assert "blue" in chat.ask(COLOUR, images=[square("blue")]).text.lower()
    chat.undo()
    without = chat.ask(COLOUR)
    assert without.text == chat.retry(cache=False).text


def test_an_image_beyond_the_providers_first_pass_is_refused(gemma):
    sequence = gemma.runtime.open(256)
    sequence.abilities = replace(sequence.abilities, chunk_limit=32)
    ids = prompt_for(gemma, user_message(COLOUR, images=[square("red")]))
    with pytest.raises(TurnError, match="only within its first 32"):
        run_alone(Stepper(sequence, ids, limit=256).logits())


@pytest.mark.parametrize("path", ["table", "gemma"])
def test_a_typed_image_marker_stays_text(path, request):
    engine = request.getfixturevalue(path)
    typed = f"What is {engine.runtime.vision.marker}?"
    ids = prompt_for(engine, user_message(typed, images=[square("red")]))
    assert IMAGE_ID not in ids
    assert typed in engine.template.vocabulary.decode(ids)


def test_old_images_leave_the_window_whole_and_unencoded(table, encodings):
    chat = chat_with(table, window=128)
    for colour in ("red", "green", "black"):
        chat.add(user_message(COLOUR, images=[square(colour)]), colour)
    reply = chat.ask(COLOUR, images=[square("blue")])
    assert reply.dropped_turns == 3 and len(encodings) == 1
    assert "blue" in reply.text.lower()


def test_a_draft_never_holds_an_image(table):
    ids = prompt_for(table, user_message(COLOUR, images=[square("red")]))
    image = [token for token in ids if token >= FIRST_IMAGE_ID]
    vocabulary = table.template.vocabulary
    words = vocabulary.encode_continuation("Here is a picture of a square")
    lookup = Lookup(vocabulary, [*words, *image])
    guesses = lookup.guess([*words, *image, *words[:4]], guided=False)
    assert image and [guess.token for guess in guesses] == words[4:]


def test_a_text_model_refuses_an_image_and_the_chat_goes_on(scripted):
    chat = Chat(scripted("Hello."))
    with pytest.raises(InputError, match="reads only text"):
        chat.ask(COLOUR, images=[square("red")])
    assert chat.ask("Hi").text == "Hello."
