"""Only a tokenizer determines the special token ids."""

import ast
import re
from pathlib import Path

import pytest
import torch
from sentencepiece.sentencepiece_model_pb2 import ModelProto

import mmtlab
from helpers import (
    SPECIAL_TOKENS,
    VOCABULARY_SIZE,
    create_small_model,
    generate_features,
    generate_sentences,
)
from mmtlab.corpus.parallel import Pair, Sentence, Split
from mmtlab.decoding.bundle import Bundle
from mmtlab.decoding.manifest import BundleMember, Manifest, write_bundle
from mmtlab.decoding.translate import (
    DecodingSettings,
    EnsembleMember,
    compute_forced_log_probabilities,
    translate_tokens,
)
from mmtlab.models.architectures.factory import build_translator
from mmtlab.models.spec import ModelSettings, ModelSpec
from mmtlab.text.subwords import SentencePieceTokenizer, SubwordSettings
from mmtlab.text.tokenizer import SpecialTokens
from mmtlab.training.batches import Examples
from mmtlab.training.data import PreparedData, SplitFiles
from mmtlab.training.loop import train_run
from mmtlab.training.objective import compute_objective
from mmtlab.training.run import Run, RunSpec
from mmtlab.training.settings import TrainingSettings

PACKAGE = Path(mmtlab.__file__).parent
TOKENIZER_MODULES = {"text/subwords.py", "text/hugging_face.py"}
SPECIAL_ID_NAME = re.compile(
    r"_?(PAD|UNK|UNKNOWN|BOS|EOS|START|END)(_TOKEN)?(_ID|_INDEX)?"
    r"|(\w+_)?(pad|unk|unknown|bos|eos|start|end)(_token)?_id|ignore_index|padding_idx"
)
SOURCES = ["a red circle", "a blue block lies here", "a wedge"]
TARGETS = ["ein roter kreis", "ein blauer block liegt hier", "ein keil"]


def find_special_id_lines(source):
    """Return the lines that create `SpecialTokens`, import the defaults or hard-code an id."""

    def is_literal(node):
        return any(
            isinstance(x, ast.Constant) and type(x.value) is int for x in ast.walk(node)
        ) and (not any(isinstance(x, ast.Attribute | ast.Subscript) for x in ast.walk(node)))

    def is_violation(node):
        match node:
            case ast.Call(func=ast.Name("SpecialTokens") | ast.Attribute(attr="SpecialTokens")):
                return True
            case ast.alias(name="_SPECIAL_TOKENS") | ast.Attribute(attr="_SPECIAL_TOKENS"):
                return True
            case ast.keyword(arg=str(name), value=value):
                names = [name]
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                names = re.findall(r"\w+", ast.unparse(target))
            case _:
                return False
        return any(map(SPECIAL_ID_NAME.fullmatch, names)) and is_literal(value)

    return [node.lineno for node in ast.walk(ast.parse(source)) if is_violation(node)]


@pytest.mark.parametrize(
    "source",
    [
        "PAD, UNKNOWN, START, END = range(4)",
        "self.eos_token_id: int = 3",
        "cross_entropy(logits, targets, ignore_index=0)",
        "build_translator(spec, SpecialTokens(*range(4)))",
        "from mmtlab.text.subwords import _SPECIAL_TOKENS",
    ],
)
def test_hard_coded_special_id_is_detected(source):
    assert find_special_id_lines(source) == [1]


def test_only_tokenizer_modules_name_special_ids():
    files = {path for path in PACKAGE.rglob("*.py") if find_special_id_lines(path.read_bytes())}
    assert {path.relative_to(PACKAGE).as_posix() for path in files} == TOKENIZER_MODULES


@pytest.mark.parametrize("kind", ["bpe", "words"])
def test_trained_tokenizer_has_the_ids_of_stored_models(kind):
    settings = SubwordSettings(40, kind, min_count=1)
    tokenizer = SentencePieceTokenizer.from_corpus(SOURCES, TARGETS, settings)
    assert tokenizer.special_tokens == SpecialTokens(pad_id=0, unknown_id=1, start_id=2, end_id=3)


@pytest.mark.parametrize(
    "variant", ["img_2w", "img_d in an LSTM", "gated in a Transformer, norm after"]
)
def test_training_step_and_decoding_are_invariant_to_token_ids(variant):
    """Reversing the ids, and the vocabulary axis of the weights, must only relabel the results."""

    def reverse_ids(sentences):
        return [[VOCABULARY_SIZE - 1 - token for token in sentence] for sentence in sentences]

    def train_and_decode(model, sources, targets):
        features, rows = generate_features(model, len(sources)), list(range(len(sources)))
        examples = Examples(sources, targets, features, model.special_tokens)
        batch = examples.create_batch(rows, torch.device("cpu"), rows)
        loss, _ = compute_objective(model, batch, TrainingSettings(margin_weight=1.0))
        loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.01).step()
        member = EnsembleMember(model, features)
        scores = compute_forced_log_probabilities(member, sources, targets)
        return [loss.item(), *scores], translate_tokens([member], sources, beam=3)

    model = create_small_model(variant)
    model.output.bias.data[SPECIAL_TOKENS.end_id] -= 3  # avoids empty translations
    relabelled = build_translator(model.spec, SpecialTokens(*reverse_ids([SPECIAL_TOKENS])[0]))
    relabelled.double().eval().load_state_dict(
        {
            name: value.flip(0) if re.fullmatch(r"(\w*embedding|output)\.\w+", name) else value
            for name, value in model.state_dict().items()
        }
    )
    sources, targets = generate_sentences(8, 1), generate_sentences(8, 2)
    expected_values, expected_tokens = train_and_decode(model, sources, targets)
    values, tokens = train_and_decode(relabelled, reverse_ids(sources), reverse_ids(targets))
    assert values == pytest.approx(expected_values, rel=1e-5)
    assert any(tokens)
    assert tokens == reverse_ids(expected_tokens)


def test_run_and_bundle_use_the_ids_of_their_tokenizer_file(tmp_path):
    original = SentencePieceTokenizer.from_corpus(SOURCES, TARGETS, SubwordSettings(60))
    proto = ModelProto.FromString(original.model)
    proto.pieces.reverse()
    data, size = PreparedData(tmp_path / "data"), len(original)
    text = data.add_text(Split([*map(Sentence, SOURCES, TARGETS, "abc", range(3), strict=True)], 3))
    (tokenizer_file := data.directory / "reversed.model").write_bytes(proto.SerializeToString())
    tokenizer, files = SentencePieceTokenizer.from_file(tokenizer_file), SplitFiles(text, None)
    assert tokenizer.special_tokens == (size - 1, size - 2, size - 3, size - 4)
    target_size = data.load_examples(files, tokenizer).target_vocabulary_size
    spec = ModelSpec("text", ModelSettings(24, 32, dropout=0.0), size, target_size)
    training = TrainingSettings(epochs=40, learning_rate=0.05, patience=40, subword_sampling=0.1)
    run = Run(
        tmp_path / "runs",
        data.directory,
        RunSpec(spec, training, tokenizer_file.name, files, files, "float32", 1, ""),
    )
    run.enqueue()
    train_run(run)
    manifest = Manifest(Pair("en", "de"), DecodingSettings(), (BundleMember(spec, None, ""),))
    write_bundle(tmp_path / "bundle", manifest, tokenizer_file, [run.weights_file])
    assert Bundle.load(tmp_path / "bundle").translate(SOURCES) == TARGETS
