"""The ways in which byte-level BPE tokenizers cut a text into words, for files that only name theirs."""

from dataclasses import dataclass

from tokenizers import Regex, pre_tokenizers


@dataclass(frozen=True)
class Splitter:
    patterns: tuple[str, ...] = ()
    """Each cuts further what those before it left. Matches and the gaps between them are words."""
    single_digits: bool = False
    """Whether each digit is a word, before anything else."""
    then_gpt2: bool = False
    """Whether GPT-2's pattern comes last."""
    whole_words: bool = False
    """Whether a word that is in the vocabulary is one token, even if no merges lead to it."""
    nfc: bool = False
    """Whether the text is first put into Unicode's composed form."""

    def pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        steps: list[pre_tokenizers.PreTokenizer] = []
        if self.single_digits:
            steps.append(pre_tokenizers.Digits(individual_digits=True))
        steps += [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=self.then_gpt2))
        return pre_tokenizers.Sequence(steps)


def _one_of(code_points: str) -> str:
    """A character class, from hexadecimal numbers and ranges of them."""
    ranges = ("-".join(rf"\x{{{end}}}" for end in item.split("-")) for item in code_points.split())
    return f"[{''.join(ranges)}]"


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)|\s+"
_CJK = _one_of("4E00-9FA5 800-4E00 AC00-D7FF")
# The letters that have a case, as DeepSeek LLM lists them. A Unicode property would grow with new versions.
_CASED = _one_of(
    "41-5A 61-7A B5 C0-D6 D8-F6 F8-1BA 1BC-1BF 1C4-293 295-2AF 370-373 376 377 37B-37D 37F 386 388-38A "
    "38C 38E-3A1 3A3-3F5 3F7-481 48A-52F 531-556 10A0-10C5 13A0-13F5 13F8-13FD 1C90-1CBA 1CBD-1CBF "
    "1D00-1D2B 1D6B-1D77 1D79-1D9A 1E00-1F15 1F18-1F1D 1F20-1F45 1F48-1F4D 1F50-1F57 1F59 1F5B 1F5D "
    "1F5F-1F7D 1F80-1FB4 1FB6-1FBC 1FBE 1FC2-1FC4 1FC6-1FCC 1FD0-1FD3 1FD6-1FDB 1FE0-1FEC 1FF2-1FF4 "
    "1FF6-1FFC 2102 2107 210A-2113 2115 2119-211D 2124 2126 2128 212A-212D 212F-2134 2139 213C-213F "
    "2145-2149 214E 2183 2184 2C00-2C7B 2C7E-2CE4 2CEB-2CEE 2CF2 2CF3 A640-A66D A680-A69B A722-A76F "
    "A771-A787 A78B-A78E AB70-ABBF FB00-FB06 FB13-FB17 FF21-FF3A FF41-FF5A 10400-1044F 104B0-104D3 "
    "104D8-104FB 10C80-10CB2 10CC0-10CF2 118A0-118DF 1E900-1E943 "
)


def _by_letters(numbers: str) -> str:
    return rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{numbers}|{_SYMBOLS}[\r\n]*|{_SPACES}"


def _by_case(numbers: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{numbers}|{_SYMBOLS}[\r\n/]*|{_SPACES}"


GPT2 = Splitter(then_gpt2=True)
STARCODER = Splitter(single_digits=True, then_gpt2=True)
CL100K = Splitter((_by_letters(_THREE_DIGITS),))
LLAMA3 = Splitter(CL100K.patterns, whole_words=True)
STABLELM2 = Splitter((_by_letters(_DIGIT),))
QWEN2 = Splitter(STABLELM2.patterns, nfc=True)
QWEN3_5 = Splitter(
    (rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|{_DIGIT}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",),
    nfc=True,
)
TEKKEN = Splitter((_by_case(_DIGIT),), whole_words=True)
O200K = Splitter((_by_case(_THREE_DIGITS, f"{_CONTRACTION}?"),))
MINICPM5 = Splitter((_THREE_DIGITS, _by_letters(r"\p{N}+")), whole_words=True)
SEED_CODER = Splitter((rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{_DIGIT}|{_SYMBOLS}|{_SPACES}",))
BLOOM = Splitter((rf" ?[^\s()|.,!?{_one_of('2026 3002 FF0C 3001 964 6D4 60C')}]+",))
FALCON = Splitter((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}"))
DEEPSEEK_CODER = Splitter((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", f"{_CJK}+", _DIGIT))
DEEPSEEK_LLM = Splitter(
    (
        r"[\r\n]",
        rf"\s?{_CASED}+",
        rf"\s?{_one_of('21-2F 3A-7E FF01-FF0F FF1A-FF5E 2018-201F 3000-3002')}+",
        r"\s+$",
        f"{_CJK}+",
        r"\p{N}+",
    )
)
DEEPSEEK_V3 = Splitter(
    (
        _THREE_DIGITS,
        f"{_one_of('4E00-9FA5 3040-30FF')}+",
        rf"{_one_of('21-2F 3A-40 5B-60 7B-7E')}[A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+"
        rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
    )
)
GGUF_DEFAULT = Splitter((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"))
"""What llama.cpp uses for a file that names none. It is no model's own."""
