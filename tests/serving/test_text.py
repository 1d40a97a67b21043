import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from xpu_llm.checkpoint.source import ModelSource
from xpu_llm.frontend.chat.style import ChatStyle
from xpu_llm.frontend.choice import Choice
from xpu_llm.frontend.errors import ApiError
from xpu_llm.frontend.protocol.requests import ChatRequest
from xpu_llm.frontend.structured_output.constraints import Constraint
from xpu_llm.frontend.text_stream import Detokenizer, StopScanner
from xpu_llm.frontend.tokenizer import Tokenizer
from xpu_llm.ipc.messages import EngineOutput, EngineRequest, Token

TEMPLATE = (
    "{% if messages[0].role == 'system' %}{{ raise_exception('No system role here') }}{% endif %}"
    "{{ bos_token }}{{ messages[0].content }}"
)


@pytest.fixture(scope="module")
def byte_level(small_model):
    return Tokenizer(ModelSource(str(small_model)), None, False)


@pytest.fixture(scope="module")
def sentence_piece(tmp_path_factory):
    """Like Llama 2's: it marks spaces, falls back to bytes, and adds BOS."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a"]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    folder = tmp_path_factory.mktemp("tokenizer")
    transformers.LlamaTokenizer(vocab=vocab, merges=[("▁", "a")], add_bos_token=True).save_pretrained(folder)
    return Tokenizer(ModelSource(str(folder)), TEMPLATE, False)


@pytest.fixture(scope="module", params=["byte_level", "sentence_piece"])
def tokenizer(request):
    return request.getfixturevalue(request.param)


def stream(backend: tokenizers.Tokenizer, tokens, after=()):
    detokenizer = Detokenizer(backend, True, after)
    return "".join(map(detokenizer.push, tokens)) + detokenizer.flush()


@given(before=st.text("ab 漢🙂é", min_size=1), after=st.text("ab \n漢🙂é"))
def test_a_continuation_decodes_to_its_text(tokenizer, before, after):
    before = "b" + before + "b"
    tokens, prompt = (tokenizer.encode(text, True, 9999).token_ids for text in (before + " " + after, before))
    assert stream(tokenizer.backend, tokens[len(prompt) :], prompt) == " " + after
    assert b"".join(map(tokenizer.token_bytes, tokens[len(prompt) :])).decode() == " " + after


def test_a_character_cut_short_is_dropped(tokenizer):
    assert stream(tokenizer.backend, tokenizer.encode("ab 𩸽", False, 99).token_ids[:-1]) == "ab "


@given(tokens=st.lists(st.integers(3, 270), max_size=30), prompt=st.lists(st.integers(0, 270), max_size=8))
def test_text_after_broken_bytes_still_arrives(tokenizer, tokens, prompt):
    ending = tokenizer.encode(" a b", False, 99).token_ids
    assert stream(tokenizer.backend, tokens + ending, prompt).endswith("a b")


def test_a_template_that_writes_bos_gets_one(sentence_piece):
    chat = sentence_piece.encode_chat([{"role": "user", "content": "a"}], True, 99)
    assert chat.token_ids.count(1) == sentence_piece.encode("a", True, 99).token_ids.count(1) == 1


def test_a_template_rejects_in_its_own_words(sentence_piece):
    with pytest.raises(ApiError, match="No system role here"):
        sentence_piece.encode_chat([{"role": "system", "content": "a"}], True, 99)


@pytest.mark.parametrize(("continues", "text"), [(True, " a"), (False, "a")])
def test_only_a_continued_message_keeps_its_first_space(sentence_piece, continues, text):
    request = ChatRequest(messages=[{"role": "assistant", "content": "b"}], continue_final_message=continues)
    reading = ChatStyle(sentence_piece).reading(request, Constraint(), "b")
    choice = Choice(
        0, EngineRequest(sentence_piece.encode("b", True, 99).token_ids, 9), request, sentence_piece, reading
    )
    (delta,) = choice.apply(EngineOutput(0, [], [Token(sentence_piece.backend.token_to_id("▁a"))], 0, "stop"))
    assert delta.text == text


@given(
    pieces=st.lists(st.text("abc", max_size=4)),
    stops=st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
)
def test_a_stop_does_not_depend_on_how_the_text_is_cut(pieces, stops):
    text, scanner, sent = "".join(pieces), StopScanner(stops), ""
    for piece in pieces:
        if not scanner.stopped:
            sent += scanner.push(piece)
    cuts = (
        end - len(s)
        for end in range(len(text) + 1)
        for s in sorted(stops, key=len)[::-1]
        if text[:end].endswith(s)
    )
    assert sent + scanner.flush() == text[: next(cuts, None)]


def test_a_stop_string_counts_only_if_it_ends_once_stops_are_allowed():
    scanner = StopScanner(["b", "abcd"])
    assert scanner.push("xab", may_stop=False) + scanner.push("c") == "x"
    assert (scanner.push("d"), scanner.match) == ("", "abcd")


@pytest.mark.parametrize("text", ["", "ab a  b\n漢🙂 " * 9000], ids=["empty", "long"])
def test_a_text_of_any_length_has_the_tokenizers_own_tokens(tokenizer, text):
    for adds in (False, True):
        assert (
            list(tokenizer.encode_any_length(text, adds))
            == tokenizer.backend.encode(text, add_special_tokens=adds).ids
        )
