import PIL.Image
import pytest

from kvchat.core.errors import InputError
from kvchat.core.images import Image
from kvchat.core.messages import Message
from kvchat.core.request import Request
from kvchat.prompt.template import Template
from kvchat.prompt.window import WindowFitter
from kvchat.runtime.vision import ImageToken, with_placeholders
from support import oracle

SPECIAL = ("<start_of_image>", "<soft>", "<end_of_image>")
SPELLING = "\n\n<start_of_image><soft><soft><soft><end_of_image>\n\n"
TAKES_TEXT = "{% for m in messages %}{{ m.role + '\n' + m.content }}<|im_end|>{% endfor %}"
TAKES_PARTS = (
    "{% for m in messages %}{{ m.role + '\n' }}{% if m.content is string %}{{ m.content }}"
    "{% elif m.role == 'user' %}{% for part in m.content %}"
    "{{ '<start_of_image>' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}<|im_end|>{% endfor %}"
)
IMAGES = tuple(Image.open(PIL.Image.new("RGB", (2, 2), colour)) for colour in ("red", "blue"))


class GemmasSpelling:
    """Frames an image in blank lines, which SmolVLM doesn't."""

    marker = "<start_of_image>"

    def __init__(self, folder):
        self.tokenizer = oracle.tokenizer(folder)

    def spell(self, image):
        return self.tokenizer.encode(SPELLING)


def prompt(folder, message):
    template = Template(folder, GemmasSpelling(folder))
    return WindowFitter(template).fit(Request(messages=(message,)), 256).ids


@pytest.mark.parametrize(
    ("template", "each"),
    [(TAKES_PARTS, SPELLING), (TAKES_TEXT, f"{SPELLING}\n")],
    ids=["parts", "text"],
)
def test_images_are_tokenised_as_if_spelled_out_in_the_whole_text(tiny, template, each):
    folder = tiny(template=template, special=SPECIAL)
    ids = prompt(folder, Message("user", "Compare.", images=IMAGES))
    whole = f"user\n{each}{each}Compare.<|im_end|>"
    assert with_placeholders(ids) == oracle.tokenizer(folder).encode(whole)
    shown = [(token.image, token.row) for token in ids if isinstance(token, ImageToken)]
    assert shown == [(image, row) for image in IMAGES for row in range(3)]


def test_an_image_that_the_template_leaves_out_is_an_error(tiny):
    folder = tiny(template=TAKES_PARTS, special=SPECIAL)
    with pytest.raises(InputError, match="shows 0 of the conversation's 2 images"):
        prompt(folder, Message("assistant", "Look.", images=IMAGES))
