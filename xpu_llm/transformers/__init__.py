"""transformers' Auto classes with low-bit loading, under the names of `ipex_llm.transformers`."""

from xpu_llm.transformers.auto import AutoLowBit as _AutoLowBit

__all__ = [
    "AutoModel",
    "AutoModelForCausalLM",
    "AutoModelForMaskedLM",
    "AutoModelForMultipleChoice",
    "AutoModelForNextSentencePrediction",
    "AutoModelForQuestionAnswering",
    "AutoModelForSeq2SeqLM",
    "AutoModelForSequenceClassification",
    "AutoModelForSpeechSeq2Seq",
    "AutoModelForTokenClassification",
]


class AutoModel(_AutoLowBit):
    _theirs = "AutoModel"


class AutoModelForCausalLM(_AutoLowBit):
    _theirs = "AutoModelForCausalLM"


class AutoModelForMaskedLM(_AutoLowBit):
    _theirs = "AutoModelForMaskedLM"


class AutoModelForMultipleChoice(_AutoLowBit):
    _theirs = "AutoModelForMultipleChoice"


class AutoModelForNextSentencePrediction(_AutoLowBit):
    _theirs = "AutoModelForNextSentencePrediction"


class AutoModelForQuestionAnswering(_AutoLowBit):
    _theirs = "AutoModelForQuestionAnswering"


class AutoModelForSeq2SeqLM(_AutoLowBit):
    _theirs = "AutoModelForSeq2SeqLM"


class AutoModelForSequenceClassification(_AutoLowBit):
    _theirs = "AutoModelForSequenceClassification"


class AutoModelForSpeechSeq2Seq(_AutoLowBit):
    _theirs = "AutoModelForSpeechSeq2Seq"


class AutoModelForTokenClassification(_AutoLowBit):
    _theirs = "AutoModelForTokenClassification"
