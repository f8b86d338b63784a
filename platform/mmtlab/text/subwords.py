"""One SentencePiece vocabulary, of subwords or of whole words, for both languages."""

import io
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal, Self

import sentencepiece

from mmtlab.storage import StoragePath
from mmtlab.text.languages import check_word_segmentation
from mmtlab.text.tokenizer import SpecialTokens
from mmtlab.utils.errors import InputError
from mmtlab.utils.setting_tags import SettingTag, tag_field
from mmtlab.utils.settings import PositiveInt, validated_dataclass

_SPECIAL_TOKENS = SpecialTokens(pad_id=0, unknown_id=1, start_id=2, end_id=3)  # of a new model
_UNKNOWN_WORD_PIECE = "<rare>"  # the unknown piece, which identifies a word-level model
_MAX_SENTENCE_BYTES = 1 << 17  # the trainer skips sentences longer than its limit
_WORD_BOUNDARY = "▁"
_BASE_ALPHABET_SIZE = 256  # enough for a pair of alphabetic scripts; Chinese needs thousands


@validated_dataclass
class SubwordSettings:
    # An upper limit: a small corpus may not have so many pieces.
    size: PositiveInt = tag_field(4000, SettingTag.FROM_SCRATCH)
    kind: Literal["bpe", "words"] = tag_field("bpe", SettingTag.FROM_SCRATCH)
    # A word that is seen less often is unknown.
    min_count: PositiveInt = tag_field(2, SettingTag.FROM_SCRATCH)
    # Add to `size` one piece per character beyond the 256th.
    scale_with_alphabet: bool = tag_field(True, SettingTag.FROM_SCRATCH)


class SentencePieceTokenizer:
    """The `Tokenizer` of a serialised SentencePiece model, which defines the special token ids."""

    source_prefix_length = 0

    def __init__(self, model: bytes) -> None:
        self.model = model
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)

    @classmethod
    def from_file(cls, path: StoragePath) -> Self:
        return cls(path.read_bytes())

    @classmethod
    def from_corpus(
        cls,
        sources: Sequence[str],
        targets: Sequence[str],
        settings: SubwordSettings,
        cased: bool = False,
    ) -> Self:
        """Train a tokenizer.

        Target pieces get the lowest ids, so the output layer can be smaller.
        """
        sentences = [*sources, *targets]
        if settings.kind == "words":
            for lines in (sources, targets):
                check_word_segmentation(lines, "subwords.kind=words")
            return cls(_build_word_model(sentences, settings))._move_used_pieces_first(targets)
        return cls(_train_bpe_model(sentences, settings, cased))._move_used_pieces_first(targets)

    @cached_property
    def special_tokens(self) -> SpecialTokens:
        processor = self._processor
        return SpecialTokens(
            processor.pad_id(), processor.unk_id(), processor.bos_id(), processor.eos_id()
        )

    @property
    def is_word_level(self) -> bool:
        return bool(
            self._processor.id_to_piece(self.special_tokens.unknown_id) == _UNKNOWN_WORD_PIECE
        )

    def _move_used_pieces_first(self, sentences: Sequence[str]) -> Self:
        used_ids = set(self.special_tokens).union(*self.encode(sentences))
        pieces, reordered = _parse_model_proto(self.model).pieces, _parse_model_proto(self.model)
        del reordered.pieces[:]  # BPE merges by score, so the order changes no segmentation
        reordered.pieces.extend(
            pieces[n] for n in sorted(range(len(self)), key=lambda n: n not in used_ids)
        )
        return type(self)(reordered.SerializeToString())

    def __len__(self) -> int:
        return int(self._processor.get_piece_size())

    def compute_piece_splits(self) -> dict[int, tuple[int, int]]:
        """Map each splittable piece's id to the ids of its two parts that were merged earliest."""
        processor = self._processor
        ids = {
            processor.id_to_piece(n): n for n in range(len(self)) if n not in self.special_tokens
        }

        def get_merge_priority(piece: str) -> float:
            return 1.0 if len(piece) == 1 else float(processor.get_score(ids[piece]))

        splits = {}
        for piece, piece_id in ids.items():
            candidates = ((piece[:cut], piece[cut:]) for cut in range(1, len(piece)))
            valid_splits = [cut for cut in candidates if cut[0] in ids and cut[1] in ids]
            if valid_splits:
                left, right = max(valid_splits, key=lambda cut: min(map(get_merge_priority, cut)))
                splits[piece_id] = ids[left], ids[right]
        return splits

    def encode(self, sentences: Sequence[str]) -> list[list[int]]:
        interned_ids = list(
            range(len(self))
        )  # an int object per token would take five times the memory
        encode_sentence = self._encode_words if self.is_word_level else self._processor.encode
        return [[interned_ids[n] for n in encode_sentence(sentence)] for sentence in sentences]

    def encode_targets(self, sentences: Sequence[str]) -> list[list[int]]:
        return self.encode(sentences)

    def count_word_tokens(self, words: Sequence[str]) -> list[int]:
        return list(map(len, self.encode(words)))

    def _encode_words(self, sentence: str) -> Any:
        """Look up each word, since SentencePiece would merge consecutive unknown words."""
        return self._processor.piece_to_id([_WORD_BOUNDARY + word for word in sentence.split()])

    def decode(self, token_ids: Sequence[Sequence[int]]) -> list[str]:
        return [" ".join(self._processor.decode(list(ids)).split()) for ids in token_ids]


def _train_bpe_model(sentences: list[str], settings: SubwordSettings, cased: bool) -> bytes:
    alphabet_size, vocabulary_size = len(set("".join(sentences)) | {" "}), settings.size
    if settings.scale_with_alphabet:
        vocabulary_size += max(0, alphabet_size - _BASE_ALPHABET_SIZE)
    if vocabulary_size < (min_size := alphabet_size + len(_SPECIAL_TOKENS)):
        raise InputError(f"subwords.size must be at least {min_size} to spell this corpus.")
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences),
        model_writer=model,
        model_type="bpe",
        vocab_size=vocabulary_size,
        hard_vocab_limit=False,
        character_coverage=1.0,
        normalization_rule_name="identity",  # decoding must restore the scored text
        # Split punctuation from untokenised words, but keep an escape such as &apos; whole.
        split_by_unicode_script=cased,
        max_sentence_length=_MAX_SENTENCE_BYTES,
        pad_id=_SPECIAL_TOKENS.pad_id,
        unk_id=_SPECIAL_TOKENS.unknown_id,
        bos_id=_SPECIAL_TOKENS.start_id,
        eos_id=_SPECIAL_TOKENS.end_id,
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


def _build_word_model(sentences: list[str], settings: SubwordSettings) -> bytes:
    counts = Counter(word for sentence in sentences for word in sentence.split())
    most_common = counts.most_common(max(0, settings.size - len(_SPECIAL_TOKENS)))
    words = [word for word, count in most_common if count >= settings.min_count]
    if not words:
        raise InputError("No word is kept. Lower subwords.min_count, or raise subwords.size.")
    model = _parse_model_proto(b"")
    model.trainer_spec.model_type, model.trainer_spec.unk_surface = "WORD", ""
    for piece in ("<pad>", _UNKNOWN_WORD_PIECE, "<s>", "</s>"):
        model.pieces.add(piece=piece, type="UNKNOWN" if piece == _UNKNOWN_WORD_PIECE else "CONTROL")
    for word in words:
        model.pieces.add(piece=_WORD_BOUNDARY + word)
    return bytes(model.SerializeToString())


def _parse_model_proto(model: bytes) -> Any:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    return ModelProto.FromString(model)
