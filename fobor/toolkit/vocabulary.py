"""Tokenisers: how each text encoder turns a sentence into tokens."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from fobor.errors import FoborError

PAD = 0


@dataclass(frozen=True)
class Vocabulary:
    """A text encoder's tokeniser.

    `encode` gives the tokens of a sentence's first words, and `follow` those of later ones. A sentence lies between the
    tokens `start` and `end`. `words` yields the whole-word tokens, the commonest first.
    """

    encode: Callable[[str], list[int]]
    follow: Callable[[str], list[int]]
    start: list[int]
    end: list[int]
    words: Callable[[], Iterator[int]]


def clip_vocabulary() -> Vocabulary:
    from open_clip import SimpleTokenizer

    tokeniser = SimpleTokenizer()
    return Vocabulary(
        tokeniser.encode,
        tokeniser.encode,
        [tokeniser.sot_token_id],
        [*tokeniser.encode("."), tokeniser.eot_token_id],
        lambda: (token for word, token in tokeniser.encoder.items() if re.fullmatch("[a-z]{3,}</w>", word)),
    )


def siglip_vocabulary(path: str) -> Vocabulary:
    """SigLIP was trained on text in lower case with no punctuation. A word's token holds the space before it."""
    from open_clip.tokenizer import get_clean_fn
    from tokenizers import Tokenizer

    tokeniser, clean = Tokenizer.from_file(path).compile(), get_clean_fn("canonicalize")

    def encode(text: str, before: str = "") -> list[int]:
        words = clean(text)
        tokens = tokeniser.encode(before + words, add_special_tokens=False).ids if words else []
        return [token for token in tokens if token != PAD]

    def words() -> Iterator[int]:
        spelled = ((token, tokeniser.id_to_token(token)) for token in range(tokeniser.get_vocab_size()))
        return (token for token, word in spelled if re.fullmatch("▁[a-z]{3,}", word or ""))

    if (end := tokeniser.token_to_id("<eos>")) is None:
        raise FoborError(f"{path} is not SigLIP 2's tokeniser: it has no <eos> token. Replace it with the model's own.")
    return Vocabulary(encode, lambda text: encode(text, " "), [], [end], words)
