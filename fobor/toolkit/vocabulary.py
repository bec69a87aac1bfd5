"""How a text tower spells a sentence in tokens."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fobor.errors import require

TOKENISER_FILE = "tokenizer.json"
PAD = 0


@dataclass(frozen=True)
class Vocabulary:
    """`encode` spells a sentence's first words, and `follow` later ones. A sentence lies between `start` and `end`.

    `words` gives the tokens that are whole words, commonest first.
    """

    encode: Callable[[str], list[int]]
    follow: Callable[[str], list[int]]
    start: list[int]
    end: list[int]
    words: Callable[[], list[int]]


def clip_vocabulary() -> Vocabulary:
    import open_clip

    tokeniser = open_clip.SimpleTokenizer()
    return Vocabulary(
        tokeniser.encode,
        tokeniser.encode,
        [tokeniser.sot_token_id],
        [*tokeniser.encode("."), tokeniser.eot_token_id],
        lambda: [token for word, token in tokeniser.encoder.items() if re.fullmatch("[a-z]{3,}</w>", word)],
    )


def siglip_vocabulary(path: Path) -> Vocabulary:
    """SigLIP was trained on text in lower case with no punctuation. A word's token holds the space before it."""
    require("train", "tokenizers")
    from open_clip.tokenizer import canonicalize_text
    from tokenizers import Tokenizer

    tokeniser: Any = Tokenizer.from_file(str(path))
    if hasattr(tokeniser, "compile"):  # from version 1, which Python 3.10 can't have
        tokeniser = tokeniser.compile()

    def encode(text: str, before: str = "") -> list[int]:
        words = canonicalize_text(text)
        tokens = tokeniser.encode(before + words, add_special_tokens=False).ids if words else []
        return [token for token in tokens if token != PAD]

    def words() -> list[int]:
        spelled = ((token, tokeniser.id_to_token(token)) for token in range(tokeniser.get_vocab_size()))
        return [token for token, word in spelled if word and word[0] == "▁" and re.fullmatch(".[a-z]{3,}", word)]

    return Vocabulary(encode, lambda text: encode(text, " "), [], [tokeniser.token_to_id("<eos>")], words)
