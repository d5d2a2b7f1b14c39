"""How each byte-level vocabulary cuts text into words. A GGUF file has only the name of its way."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each cuts up the pieces that the one before it left
    whole_words: bool = False  # a word that is a token is taken as it is, whatever the merges say
    adds_bos: bool = False  # unless the file says otherwise


_ENDINGS = r"(?:'[sStTmMdD]|'[rRvV][eE]|'[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"


def _like_gpt4(number: str, letter: str = r"\p{L}") -> tuple[str]:
    return (rf"{_ENDINGS}|{_LEAD}[{letter}]+|{number}| ?[^\s{letter}\p{{N}}]+[\r\n]*|{_BLANKS}",)


def _by_case(number: str, ending: str = "") -> tuple[str]:
    """As in llama.cpp, only ASCII letters have a case, and a combining mark ends a word."""
    upper, lower = r"[\p{L}&&[^a-z]]", r"[\p{L}&&[^A-Z]]"
    words = rf"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return (rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}",)


_BY_NAMES = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo gigachat a.x-4.0 mellum trillion granite-docling": PreTokenizer((_GPT2,)),
    "smollm refact starcoder command-r exaone minerva-7b": PreTokenizer((r"\p{N}", _GPT2)),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "llama-bpe llama3 llama-v3 falcon3 pixtral midm-2.0": PreTokenizer(
        _like_gpt4(r"\p{N}{1,3}"), whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer(_like_gpt4(r"\p{N}{1,3}")),
    "glm4 glm5": PreTokenizer(_like_gpt4(r"\p{N}{1,3}"), whole_words=True),
    "qwen2 deepseek-r1-qwen megrez kormo stablelm2 solar-open": PreTokenizer(_like_gpt4(r"\p{N}")),
    "qwen35": PreTokenizer(_like_gpt4(r"\p{N}", r"\p{L}\p{M}")),
    "tekken": PreTokenizer(_by_case(r"\p{N}"), whole_words=True, adds_bos=True),
    "gpt-4o llama4": PreTokenizer(_by_case(r"\p{N}{1,3}", f"{_ENDINGS}?")),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
    "deepseek-v3": PreTokenizer(
        (
            r"\p{N}{1,3}",
            "[\u4e00-\u9fa5\u3040-\u30ff]+",
            rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+"
            rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_BLANKS}",
        )
    ),
}
# By tokenizer.ggml.pre.
PRE_TOKENIZERS = {name: each for names, each in _BY_NAMES.items() for name in names.split()}
