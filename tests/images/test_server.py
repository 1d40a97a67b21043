"""SmolVLM behind a real server, through the clients that people use."""

import json
import random
from concurrent.futures import ThreadPoolExecutor, wait
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import anthropic
import psutil
import pytest
from PIL import Image

from tests.images.host import hosting
from tests.images.pictures import (
    SMOL_VLM,
    asking,
    block,
    data_url,
    disc,
    noise,
    part,
    png_claiming,
    saved,
    text,
    turned_by,
)
from tests.serving.test_other_routes import figures
from tests.support.servers import serving, wait_for
from xpu_llm import LLM, InputError, SamplingParams
from xpu_llm.base.sizes import MIB

CHAT = "/v1/chat/completions"
COLOUR = "What color is the circle?"
GREEDY = {"model": SMOL_VLM, "temperature": 0, "max_tokens": 12}
LOW_BIT = ("--load-in-low-bit", "sym_int8")
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def server():
    """An image is one tile."""
    flags = ["--max-model-len", 1024, "--mm-processor-kwargs", '{"max_pixels": 262144}']
    flags += ["--limit-mm-per-prompt", '{"image": 3}', "--allowed-media-domains", "127.0.0.1"]
    with serving(SMOL_VLM, *LOW_BIT, *flags) as server:
        yield server
        assert "Traceback" not in server.log


def answer(server, *parts, **fields):
    reply = server.client.chat.completions.create(messages=asking(*parts), **GREEDY | fields)
    return reply.choices[0].message.content.lower()


def messages_of(server):
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)


def message(server, messages, max_tokens=12):
    with messages_of(server) as client:
        return client.messages.create(
            model=SMOL_VLM, messages=messages, max_tokens=max_tokens, extra_body={"temperature": 0}
        )


def post(server, *parts, **fields):
    return server.http.post(CHAT, json={"messages": asking(*parts)} | GREEDY | fields)


def photo(name):
    """One that scikit-learn ships."""
    return (Path(find_spec("sklearn").origin).parent / "datasets/images" / name).read_bytes()


def test_it_sees_a_picture_through_every_protocol(server):
    red = disc("red")
    said = answer(server, part(red), COLOUR)
    assert "red" in said
    reply = message(server, asking(block(red), COLOUR))
    assert reply.content[0].text.lower().strip() == said.strip()
    assert reply.usage.cache_read_input_tokens >= 64
    with messages_of(server) as client:
        counted = client.messages.count_tokens(model=SMOL_VLM, messages=asking(block(red), COLOUR))
    assert counted.input_tokens == reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    tokenized = server.http.post("/tokenize", json={"messages": asking(part(red), COLOUR)}).json()
    assert tokenized["count"] == counted.input_tokens
    content = [{"type": "input_image", "image_url": data_url(red)}, {"type": "input_text", "text": COLOUR}]
    response = server.client.responses.create(
        model=SMOL_VLM, input=asking(*content), temperature=0, max_output_tokens=12
    )
    assert response.output_text.lower().strip() == said.strip()
    # Without its tile the image token is an ordinary one, so nothing of the picture is reused.
    raw = server.client.completions.create(prompt=tokenized["tokens"], **GREEDY)
    assert raw.usage.prompt_tokens_details.cached_tokens == 0


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ([part(disc("red")), part(b"no image")], "Image 2 is not a JPEG"),
        ([part(png_claiming(30_000, 30_000))], "more than 120,000,000 pixels"),
        ([part(saved(noise(64, 64))[:3000])], "Image 1 is damaged"),
        ([part(disc("red"))] * 4, "at most 3"),
        ([part(disc("red")), "word " * 980], "maximum context length"),
        ([part("http://localhost/image.png")], "--allowed-media-domains"),
    ],
    ids=range(6),
)
def test_a_bad_image_gets_a_400(server, parts, words):
    response = post(server, *parts, stream=True)
    assert (response.status_code, words in response.text) == (400, True), response.text
    wait_for(lambda: len(psutil.Process(server.process.pid).children()) == 1)  # the decoder has ended


def test_a_slow_url_holds_up_nobody(server):
    with hosting() as host, ThreadPoolExecutor(4) as pool:
        padded = {"messages": asking(part(f"{host.url}/slow"), COLOUR), "padding": "a" * 1_000_000} | GREEDY
        waiting = [pool.submit(server.http.post, CHAT, json=padded) for _ in range(4)]
        wait_for(lambda: len(host.asked) == 4)
        assert post(server, "Hello", padding="a" * 1_000_000).status_code == 200
        assert "red" in answer(server, part(f"{host.url}/to?/image"), COLOUR)
        assert not any(one.done() for one in waiting)
        host.go_on.set()
        assert [one.result().status_code for one in waiting] == [200] * 4


@slow
def test_a_large_body_gives_the_image_that_a_small_one_does(server):
    file, other = saved(disc("blue")), part(saved(noise(900, 700)))
    said = answer(server, part(file), COLOUR)
    assert "blue" in said
    body = json.dumps({"unused": other, "messages": asking(part(file), COLOUR)} | GREEDY).encode()
    chunks = (body[start : start + 9999] for start in range(0, len(body), 9999))
    for content in (body, chunks):
        reply = server.http.post(CHAT, content=content, headers={"content-type": "application/json"}).json()
        assert reply["choices"][0]["message"]["content"].lower() == said
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= 64


@slow
def test_too_many_bytes_get_a_413(server):
    response = post(server, part(random.Random(0).randbytes(65 * MIB)))
    assert (response.status_code, "64" in response.text) == (413, True)
    assert "red" in answer(server, part(disc("red")), COLOUR)


@slow
def test_it_sees_a_tools_result(server):
    use = {"type": "tool_use", "id": "a", "name": "screenshot", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [block(disc("green"))]}
    history = [*asking("Take a screenshot."), {"role": "assistant", "content": [use]}]
    assert "green" in message(server, [*history, *asking(result, text(COLOUR))], 24).content[0].text.lower()


@slow
def test_choices_share_an_image_and_a_stream_outlives_the_engine(server):
    fields = GREEDY | {"messages": asking(part(photo("china.jpg")), "Describe the image."), "max_tokens": 150}
    fields["extra_body"] = {"ignore_eos": True}
    first, second = server.client.chat.completions.create(**fields, n=2).choices
    pieces = []
    for chunk in server.client.chat.completions.create(**fields, stream=True):
        pieces.append(chunk.choices[0].delta.content or "")
        if len(pieces) == 3:
            server.ranks[0].kill()
    assert "".join(pieces) == first.message.content == second.message.content
    assert "Restarting it, with 1 open requests" in server.log


@slow
def test_it_describes_photos_in_all_their_tiles():
    with serving(SMOL_VLM, *LOW_BIT) as server:
        said = answer(server, part(photo("flower.jpg")), "Describe the image.", max_tokens=40)
        assert "flower" in said
        asked = asking(block(photo("china.jpg")), "Describe the image.")
        described = message(server, asked, 40).content[0].text.lower()
        assert any(word in described for word in ("building", "tower", "pagoda", "temple"))


@slow
def test_the_largest_photos_stay_within_the_plan():
    """A few of them fill the room for tiles, so the others wait."""
    base = noise(40, 30)
    large = base.resize((8064, 6048), Image.Resampling.NEAREST)
    files = [
        saved(large, "JPEG", exif=turned_by(6), progressive=True),
        saved(large.convert("RGBA"), compress_level=1),
        saved(base.resize((4160, 3120)).convert("RGBA"), "WEBP", method=0),
        *(saved(noise(2048, 2048, seed), compress_level=0) for seed in range(3)),
    ]
    with serving(SMOL_VLM, *LOW_BIT, "--max-model-len", 1200, "--max-num-seqs", 4) as server:
        with ThreadPoolExecutor(len(files)) as pool:
            bodies = [{"messages": asking(part(file), "Hm?"), "max_tokens": 1} for file in files]
            running = [pool.submit(server.http.post, CHAT, json=body, timeout=3000) for body in bodies]
            while wait(running, timeout=0.05).not_done:
                server.measure()
        assert [one.result().status_code for one in running] == [200] * len(files)
        planned = figures(server)["xpu_llm:planned_memory_bytes host"]
        assert server.peak_bytes <= planned


@slow
def test_prompts_full_of_images_wait_for_room_and_stay_within_their_reserve():
    """Each client leaves once it is served, so that aborted tiles are on their way while the next come."""
    limit = ("--limit-mm-per-prompt", '{"image": 7}')
    body = {"messages": asking(*[part(noise(64, 64, seed)) for seed in range(7)]), "n": 2, "stream": True}
    with serving(SMOL_VLM, *LOW_BIT, *limit, "--max-model-len", 8192, "--max-num-seqs", 4) as server:

        def status(_):
            with server.http.stream("POST", CHAT, json=body) as response:
                next(islice(response.iter_raw(), 2, None))
                return response.status_code

        assert post(server, part(disc("red", (400, 50))), max_tokens=1).status_code == 200
        idle_bytes = server.measure()
        with ThreadPoolExecutor(6) as pool:
            running = [pool.submit(status, index) for index in range(6)]
            while wait(running, timeout=0.02).not_done:
                server.measure()
        assert [one.result() for one in running] == [200] * 6
        prompt_bytes, small_decoder_bytes = 7 * 17 * 3 * 512**2, 48 * MIB
        assert prompt_bytes < server.peak_bytes - idle_bytes <= 4 * prompt_bytes + small_decoder_bytes


@slow
def test_llm_chat_takes_images():
    settings = {"load_in_low_bit": "sym_int8", "mm_processor_kwargs": {"max_pixels": 262144}}
    held = {"type": "image_pil", "image_pil": disc("red")}
    with hosting() as host, LLM(SMOL_VLM, allowed_media_domains=["127.0.0.1"], **settings) as llm:
        chats = [asking(image, COLOUR) for image in (held, part(disc("blue")), part(f"{host.url}/image"))]
        results = llm.chat(chats, SamplingParams(temperature=0, max_tokens=12), use_tqdm=False)
        for colour, result in zip(("red", "blue", "red"), results, strict=True):
            assert colour in result.outputs[0].text.lower()
        with pytest.raises(InputError, match="Prompt 0: Image 1 is not a JPEG"):
            llm.chat(asking(part(b"no image")))
