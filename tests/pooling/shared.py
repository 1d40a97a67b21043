from tests.support import PROSE

MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"

QUERY = "What did the keeper grow?"
TEXTS = [
    "A cat sat on the mat.",
    PROSE,
    "",
    "  Grüße aus KÖLN, 東京 and 🙂\n",
    "He grew onions. [SEP] </s> is how some models end a text.",
    "x",
]
TOO_LONG = " ".join([PROSE] * 40)  # longer than a piece that the tokenizer reads at once
