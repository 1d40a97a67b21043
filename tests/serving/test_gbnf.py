"""GBNF that llama.cpp takes, and that llguidance's converter alone would refuse or misread."""

import pytest

from tests.serving.test_grammars import accepts
from xpu_llm.frontend.errors import ApiError
from xpu_llm.frontend.structured_output.grammars import written_grammar


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (r'root ::= "\u00e9\xe9"', "éé", "e"),
        (r'root ::= [\U0001F600-\U0001F64F] "\U0001F600"', "😁😀", "a"),
        (r"root ::= [\u0400-\u04FF]+", "да", "a"),
        (r'root ::= "\[\]\"\\"', '[]"\\', "["),
        ('root ::= 1st start\n1st ::= "a"\nstart ::= "q"', "aq", "a"),
        ('root ::= Ab ab\nAb ::= "1"\nab ::= "2"', "12", "11"),
        (r"root ::= [a\-z] [a-]", "--", "b-"),
        ("root ::= [a&&~]+", "&~a", "b"),
        ('root ::= "a\tb" # it\'s "x\n', "a\tb", "ab"),
        (r'root ::= [^"\\\x7F\x00-\x1F]{2,3} "\n\x20"', "é/\n ", 'a"\n '),
        ('root ::= [+-/] "#" ""', ".#", "a#"),
    ],
)
def test_escapes_and_names(grammar, good, bad):
    lark = written_grammar(grammar, "grammar")
    assert accepts(lark, good)
    assert not accepts(lark, bad)


@pytest.mark.parametrize(
    ("grammar", "words"),
    [("root ::= " + "[" * 500_000, "character 9 is not closed"), (r'root ::= "\q"', "unknown escape")],
    ids=["unclosed", "escape"],
)
def test_a_fault_is_named(grammar, words):
    with pytest.raises(ApiError, match=words):
        written_grammar(grammar, "grammar")
