"""Token ids and pixels, against transformers' processors with their Pillow backend."""

import json
import random
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import gguf
import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from tests.images.pictures import SMOL_VLM, asking, block, data_url, noise, part, text
from xpu_llm.base.errors import InputError
from xpu_llm.base.run import Limits
from xpu_llm.checkpoint.image_processing import read_image_processing
from xpu_llm.checkpoint.source import ModelSource
from xpu_llm.frontend.chat.style import ChatStyle
from xpu_llm.frontend.defaults import read_defaults
from xpu_llm.frontend.errors import ApiError
from xpu_llm.frontend.images.prompts import ImagePrompts
from xpu_llm.frontend.images.urls import Fetcher
from xpu_llm.frontend.protocol.media import LEFT_OUT
from xpu_llm.frontend.protocol.requests import ChatRequest
from xpu_llm.frontend.served_model import ServedModel
from xpu_llm.frontend.tokenizer import Tokenizer
from xpu_llm.ipc.messages import EngineOutput, Submit, Token
from xpu_llm.memory.images import tiles_bytes
from xpu_llm.serving.anthropic import translation as anthropic
from xpu_llm.serving.anthropic.protocol import MessagesRequest
from xpu_llm.serving.responses import translation as responses
from xpu_llm.serving.responses.protocol import ResponsesRequest
from xpu_llm.serving.responses.tools import Toolbox
from xpu_llm.spec.images import families
from xpu_llm.supervisor.open_requests import OpenRequests

RAW = {"do_rescale": False, "do_normalize": False}
SIZES = [(333, 217), (40, 700), (9, 7), (1500, 1100)]
QWEN_TOKENS = {"image_token": "<|image_pad|>", "a": "<|vision_start|>", "b": "<|vision_end|>"}
GEMMA_3_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
GEMMA_4_TOKENS = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
GEMMA_4_TOKENS |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}


def template(placeholder, roles="user tool"):
    """It trims each text, as Gemma's do. Other roles' parts are written as Python would."""
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string or m.role not in '"
        + roles
        + "' %}{{ m.content }}{% else %}{% for p in m.content %}{% if p.type == 'image' %}"
        + placeholder
        + "{% else %}{{ p.text | trim }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def qwen_pixels(output, patch):
    ends = np.cumsum([np.prod(grid) for grid in output["image_grid_thw"]])
    for patches, (_, rows, columns) in zip(
        np.split(output["pixel_values"], ends[:-1]), output["image_grid_thw"], strict=True
    ):
        first_frame = patches.reshape(rows // 2, columns // 2, 2, 2, 3, 2, patch, patch)[..., 0, :, :]
        yield first_frame.transpose(0, 2, 5, 1, 3, 6, 4).reshape(rows * patch, columns * patch, 3)


def gemma_4_pixels(output, patch):
    for patches, places in zip(output["pixel_values"], output["image_position_ids"], strict=True):
        columns, rows = places.max(axis=0) + 1
        grid = patches[: rows * columns].reshape(rows, columns, patch, patch, 3)
        yield grid.transpose(0, 2, 1, 3, 4).reshape(rows * patch, columns * patch, 3)


def whole_pixels(output, patch):
    images = np.asarray(output["pixel_values"])
    images = images.reshape(-1, *images.shape[-3:])
    sizes = output.get("image_sizes", [image.shape[1:] for image in images])
    for image, (height, width) in zip(images, sizes, strict=True):
        if image.any():  # or it pads the batch
            yield image[:, :height, :width].transpose(1, 2, 0)


class MistralProcessor:
    """transformers' own imports torchvision. This writes out the rows that its image processor gives."""

    def __init__(self, image_processor, tokenizer):
        self.image_processor, self.tokenizer = image_processor, tokenizer

    def __call__(self, images, text, **options):
        output = self.image_processor(images[0], patch_size=28, **RAW)
        first, *rest = text[0].split("[IMG]")
        for (height, width), after in zip(output["image_sizes"], rest, strict=True):
            first += "[IMG_BREAK]".join(["[IMG]" * (width // 28)] * (height // 28)) + "[IMG_END]" + after
        return dict(output) | self.tokenizer([first], add_special_tokens=False).data


@dataclass(frozen=True)
class Family:
    name: str
    patch: int
    merge: int
    tokens: dict
    image_processor: str
    settings: dict
    processor: object
    pixels: object = whole_pixels


FAMILIES = {
    "smolvlm": Family(
        "idefics3",
        16,
        4,
        {},
        "Idefics3",
        {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}},
        lambda images, tokenizer: transformers.Idefics3Processor(images, tokenizer, image_seq_len=64),
    ),
    "qwen2_5_vl": Family(
        "qwen2_5_vl",
        14,
        2,
        QWEN_TOKENS,
        "Qwen2VL",
        {"min_pixels": 3136, "max_pixels": 1280 * 28**2},
        lambda images, tokenizer: transformers.Qwen2_5_VLProcessor(images, tokenizer, None),
        qwen_pixels,
    ),
    "qwen3_vl": Family(
        "qwen3_vl",
        16,
        2,
        QWEN_TOKENS,
        "Qwen2VL",
        {"size": {"shortest_edge": 65536, "longest_edge": 1_000_000}, "patch_size": 16},
        lambda images, tokenizer: transformers.Qwen3VLProcessor(images, tokenizer, None),
        qwen_pixels,
    ),
    "gemma3": Family(
        "gemma3",
        14,
        4,
        GEMMA_3_TOKENS | {"image_token": "<image_soft_token>"},
        "Gemma3",
        {"size": {"height": 896, "width": 896}},
        lambda images, tokenizer: transformers.Gemma3Processor(images, tokenizer),
    ),
    "gemma4": Family(
        "gemma4",
        16,
        3,
        GEMMA_4_TOKENS,
        "Gemma4",
        {},
        lambda images, tokenizer: transformers.Gemma4Processor(None, images, tokenizer, None),
        gemma_4_pixels,
    ),
    "mistral3": Family(
        "mistral3",
        14,
        2,
        {"a": "[IMG]", "b": "[IMG_BREAK]", "c": "[IMG_END]"},
        "Pixtral",
        {"size": {"longest_edge": 980}, "patch_size": 14},
        MistralProcessor,
    ),
}


def served(tokenizer, processing, per_prompt=None, max_pixels=None, context=16384):
    images, size = processing.limits(per_prompt, max_pixels), tokenizer.backend.get_vocab_size()
    requests = OpenRequests(Limits(1, context, 256, 8, 16, 1024, images=images))
    return ServedModel(
        *(["m"], size, 0, 0, None, {}, tokenizer),
        ChatStyle(tokenizer, image_placeholder=processing.placeholder),
        read_defaults(ModelSource(SMOL_VLM)),
        SimpleNamespace(requests=requests, refusal=None),
        random.Random(0),
        images=ImagePrompts(processing, images, tokenizer, size, Fetcher([])),
    )


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A family's files as transformers saves them, over SmolVLM's vocabulary."""

    @cache
    def build(name):
        family, folder = FAMILIES[name], tmp_path_factory.mktemp(name)
        theirs = transformers.AutoTokenizer.from_pretrained(SMOL_VLM, extra_special_tokens=family.tokens)
        images = getattr(transformers, f"{family.image_processor}ImageProcessorPil")(**family.settings)
        images.save_pretrained(folder)
        (folder / "config.json").write_text("{}")
        processing = read_image_processing(
            source := ModelSource(str(folder)), family.name, family.patch, family.merge, None
        )
        if name != "smolvlm":
            theirs.chat_template = template(processing.placeholder)
        theirs.save_pretrained(folder)
        # Without torchvision there is no video processor to give them.
        with mock.patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"):
            return Tokenizer(source, None, False), processing, family.processor(images, theirs)

    return build


def engine_request(model, request):
    generation = model.chat(request if isinstance(request, ChatRequest) else ChatRequest(messages=request))
    generation.start()
    return generation.choices[0].request


def prompt_text(model, messages):
    return model.chat_prompt(ChatRequest(messages=messages)).text


@pytest.mark.parametrize("name", FAMILIES)
def test_ids_and_pixels_equal_transformers(built, name):
    tokenizer, processing, processor = built(name)
    images, image = [noise(*size, seed) for seed, size in enumerate(SIZES)], {"type": "image"}

    def history(parts):
        first, second, third, fourth = parts
        answer = {"role": "assistant", "content": "Noise."}
        return [*asking(first, " Which?\n", second, third), answer, *asking("And this?\n", fourth)]

    written = processor.tokenizer.apply_chat_template(
        history([image] * 4), tokenize=False, add_generation_prompt=True
    )
    expected = processor(images=[images], text=[written], add_special_tokens=False, **RAW)
    model, messages = served(tokenizer, processing), history(map(part, images))
    request = engine_request(model, messages)
    assert list(request.prompt) == list(expected["input_ids"][0])
    assert model.chat_tokens(ChatRequest(messages=messages)) == request.prompt
    family, image_token = FAMILIES[name], tokenizer.added_token(processing.image_token)
    for tile, pixels in zip(request.images, family.pixels(expected, family.patch), strict=True):
        assert np.array_equal(
            np.frombuffer(tile.pixels, np.uint8).reshape(tile.height, tile.width, 3), pixels
        )
        own = request.prompt[tile.start : tile.end]
        assert own[0] == own[-1] == image_token
        assert own.count(image_token) == tile.width * tile.height // processing.token_side**2
    assert len({tile.digest for tile in request.images}) == len({tile.pixels for tile in request.images})


PROCESSINGS = [
    families.SmolVlmImages(16, 4, 1, 512, 2048),
    families.SmolVlmImages(14, 3, 1, 384, 1536),
    families.SmolVlmImages(16, 4, 1, 512, 2048, splits=False),
    families.QwenImages(16, 2, 3, 65536, 4096**2),
    families.Gemma4Images(16, 3, 3, 280),
    families.MistralImages(14, 2, 3, 1540),
]
EDGES = st.integers(1, 3000) | st.integers(1, 65535)


@pytest.mark.parametrize("processing", PROCESSINGS, ids=repr)
@given(st.tuples(EDGES, EDGES), st.none() | st.integers(1, 10**5) | st.integers(1, 10**8))
def test_no_image_passes_the_limits(processing, size, max_pixels):
    limits = processing.limits(None, max_pixels)
    layout = processing.layout(size, limits.most_pixels)
    columns, rows = processing.token_grid(layout.tile)
    assert min(columns, rows, *layout.grid, *layout.sizes[0]) >= 1
    assert layout.tiles * layout.tile_bytes <= 3 * limits.most_pixels
    assert columns * rows * processing.merge**2 <= limits.tile_patches
    assert columns * rows + (rows - 1) * bool(processing.break_token) <= limits.tile_tokens


@given(st.tuples(st.integers(20, 4000), st.integers(20, 4000)))
def test_sizes_equal_transformers(size):
    from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    def ours(processing):
        return processing.layout(size, processing.limits(None, None).most_pixels)

    smol, _, _, qwen, gemma, _ = PROCESSINGS
    assert ours(qwen).tile[::-1] == smart_resize(*size[::-1], 32, 65536, 1280 * 32**2)
    assert ours(gemma).tile[::-1] == get_aspect_ratio_preserving_size(*size[::-1], 16, 280 * 9, 3)
    theirs = transformers.Idefics3ImageProcessorPil(**FAMILIES["smolvlm"].settings)
    assert ours(smol).grid[::-1] == theirs.get_number_of_image_patches(*size[::-1])[1:]


def test_a_cap_on_pixels_lowers_and_raises_within_the_models_own():
    smol, _, _, qwen, gemma, mistral = PROCESSINGS
    assert [qwen.limits(2, cap).tile_tokens for cap in (None, 10**9, 102400)] == [1280, 16384, 100]
    assert [gemma.limits(2, cap).tile_tokens for cap in (None, 10**9, 500_000)] == [280, 280, 140]
    assert [mistral.limits(2, cap).tile_patches for cap in (None, 10**9)] == [4 * 1280, 110**2]
    assert [smol.limits(2, cap).most_pixels // 512**2 for cap in (None, 10**9, 1024**2, 1)] == [17, 17, 5, 1]


def test_settings_come_from_either_file_or_from_the_mmproj(tmp_path):
    def read(family, mmproj=None):
        return read_image_processing(ModelSource(str(tmp_path)), family, 16, 2, mmproj)

    (tmp_path / "config.json").write_text("{}")
    assert read("qwen3_vl") == families.QwenImages(16, 2, 3, 65536, 4096**2)
    nested = {"image_processor": {"size": {"shortest_edge": 1024, "longest_edge": 9000}, "resample": 2}}
    (tmp_path / "processor_config.json").write_text(json.dumps(nested))
    assert read("qwen3_vl") == families.QwenImages(16, 2, 2, 1024, 9000)
    (tmp_path / "processor_config.json").write_text('{"image_processor": {"max_pixels": "many"}}')
    with pytest.raises(InputError, match="max_pixels must be a whole number"):
        read("qwen3_vl")
    writer = gguf.GGUFWriter(tmp_path / "mmproj.gguf", "clip")
    writer.add_vision_image_size(384)
    writer.add_vision_preproc_image_size(768)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    mmproj = ModelSource(str(tmp_path)), "mmproj.gguf"
    assert read("idefics3", mmproj) == families.SmolVlmImages(16, 2, 1, 384, 768)


@pytest.fixture(scope="module")
def qwen(built):
    return served(*built("qwen2_5_vl")[:2])


def test_text_that_spells_an_image_token_stays_text(qwen):
    spelled = "<|vision_start|><|image_pad|><|vision_end|>"
    request = engine_request(qwen, asking(spelled, part(noise(56, 56)), spelled))
    (tile,) = request.images
    assert request.prompt.count(qwen.tokenizer.added_token("<|image_pad|>")) == tile.end - tile.start == 4
    assert qwen.tokenizer.backend.decode(request.prompt).count(spelled) == 2


def test_all_three_protocols_give_one_prompt(qwen):
    asked, shot = noise(60, 60), noise(90, 60)
    call = {"id": "a", "function": {"name": "look", "arguments": "{}"}}
    chat = [
        *asking("See", part(asked), "this"),
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": [text("Here"), part(shot)]},
    ]
    blocks = [
        *asking("See", block(asked), "this"),
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look"}]},
        *asking({"type": "tool_result", "tool_use_id": "a", "content": [text("Here"), block(shot)]}),
    ]
    first, second = ({"type": "input_image", "image_url": data_url(image)} for image in (asked, shot))
    items = ResponsesRequest(
        input=[
            *asking("See", first, "this"),
            {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": [text("Here"), second]},
        ]
    )
    expected = engine_request(qwen, chat)
    assert [tile.width for tile in expected.images] == [56, 84]
    for request in (
        anthropic.chat_request(MessagesRequest(messages=blocks), (), qwen.media),
        responses.chat_request(items, Toolbox(items), qwen.media),
    ):
        other = engine_request(qwen, request)
        assert (other.prompt, other.images) == (expected.prompt, expected.images)


def test_images_follow_results_that_are_put_in_order(qwen):
    calls = [{"id": id, "function": {"name": "look"}} for id in "ab"]
    results = [
        {"role": "tool", "tool_call_id": id, "content": [part(noise(width, 56))]}
        for id, width in (("b", 112), ("a", 84))
    ]
    request = engine_request(qwen, [*asking("Look"), {"role": "assistant", "tool_calls": calls}, *results])
    assert [tile.width for tile in request.images] == [84, 112]


@pytest.mark.parametrize("roles", ["user", ""])
def test_an_image_passes_through_a_template_that_takes_no_parts_there(built, roles):
    tokenizer, processing, _ = built("qwen2_5_vl")
    image = part(noise(56, 56))
    messages = [{"role": "system", "content": [text("Logo:"), image]}, *asking(image, "Same?")]
    with mock.patch.object(tokenizer.pretrained, "chat_template", template(processing.placeholder, roles)):
        written = prompt_text(served(tokenizer, processing), messages)
    assert written.replace(processing.placeholder, "@").split("<|im_start|>")[1:3] == [
        "system\nLogo:@<|im_end|>\n",
        "user\n@Same?<|im_end|>\n",
    ]


def test_other_spellings_of_an_image(qwen):
    image = noise(56, 56)
    expected = engine_request(qwen, asking("What?", part(image)))
    for messages in (
        asking("What?", {"type": "image_pil", "image_pil": image}),
        asking("What?", {"type": "image", "image": image}),
        asking("What?", {"type": "image_url", "image_url": data_url(image)}),
        [{"role": "user", "content": "What?", "images": [data_url(image).partition(",")[2]]}],
    ):
        request = engine_request(qwen, messages)
        assert (request.prompt, request.images) == (expected.prompt, expected.images)


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ([part(noise(8, 8))] * 33, "33 images, and at most 32"),
        ([part(noise(8, 8)), part("data:image/png;base64,!!")], "Image 2 is not valid base64"),
        ([part("data:image/svg+xml,<svg/>")], "does not begin like"),
        ([part(str(Path(__file__)))], "Local files are never read"),
        ([part(Path(__file__).as_uri())], "Local files are never read"),
        ([{"type": "input_audio", "input_audio": {}}], "no audio"),
        ([{"type": "image_url"}], "each part must be"),
    ],
)
def test_what_is_refused(qwen, parts, words):
    with pytest.raises(ApiError, match=words):
        prompt_text(qwen, asking(*parts))


def test_without_vision_the_reason_is_given_and_a_result_gets_a_note(qwen):
    blind = ServedModel(**vars(qwen) | {"images": None, "why_no_images": "--language-model-only"})
    broken = part("data:image/png;base64,!!")
    with pytest.raises(ApiError, match=r"text only.*--language-model-only"):
        prompt_text(blind, asking(broken))
    result = {"role": "tool", "content": [text("Here"), broken]}
    assert f"Here\n{LEFT_OUT}" in prompt_text(blind, [*asking("Look"), result])


def test_choices_take_turns_within_the_room_for_tiles_and_then_let_them_go(built):
    model, sent = served(*built("smolvlm")[:2], context=4096), []
    requests = model.engine.requests
    requests.engine_ready(sent.append, requests.limits)
    generation = model.chat(ChatRequest(messages=asking(part(noise(400, 100))), n=20, max_tokens=1))
    assert not generation.choices[0].request.images[0].pixels
    generation.start(SimpleNamespace(meter=mock.Mock, account=mock.Mock()))
    open_bytes = []
    for submit in sent:
        assert isinstance(submit, Submit)
        open_bytes.append(len(requests) * sum(len(tile.pixels) for tile in submit.request.images))
        requests.deliver(EngineOutput(submit.request_id, generated=[Token(5)], finish_reason="length"))
    assert len(sent) == 20
    assert 0 < open_bytes[-1] < max(open_bytes) <= tiles_bytes(requests.limits)
    assert not any(choice.request.images for choice in generation.choices)
