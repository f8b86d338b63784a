"""A tiny T5 that is pretrained on the demo corpus's text, so that `selftest` downloads none."""

from importlib.util import find_spec
from pathlib import Path

import torch

from mmtlab.corpus.demo import ensure_demo_corpus
from mmtlab.corpus.parallel import TRAIN, Pair
from mmtlab.storage import compute_digest, write_atomically
from mmtlab.storage.code_keys import compute_pattern_digest
from mmtlab.text.english import INSTALL_HINT
from mmtlab.text.lines import read_text
from mmtlab.utils.errors import InputError

_SPECIAL_TOKENS = ("<pad>", "</s>", "<unk>")  # in T5's order
_STEP_COUNT, _BATCH_SIZE, _LEARNING_RATE = 120, 16, 0.005


def ensure_demo_translator(cache: Path, pair: Pair) -> Path:
    """Return the translator's directory, training it on first use."""
    if not find_spec("transformers"):
        raise InputError(f"A pretrained translator needs the transformers library. {INSTALL_HINT}")
    corpus = ensure_demo_corpus(cache, pair)
    key = compute_digest(corpus.name, compute_pattern_digest(["studies/data/demo_translator.py"]))
    if not (directory := cache / "demo" / f"translator-{key}").exists():
        sources, targets = (
            read_text(corpus / "raw" / f"{TRAIN}.{language}").splitlines()
            for language in (pair.source, pair.target)
        )
        with write_atomically(directory) as temporary_path, torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            _train_translator(sources, targets, temporary_path)
    return directory


def _train_translator(sources: list[str], targets: list[str], directory: Path) -> None:
    import transformers

    transformers.logging.disable_progress_bar()
    words = sorted({f"▁{word.rstrip('.')}" for x in (*sources, *targets) for word in x.split()})
    vocabulary = [(token, -1.0) for token in (*_SPECIAL_TOKENS, ".", *words)]
    tokenizer = transformers.T5Tokenizer(vocabulary, extra_ids=0)
    config = transformers.AutoConfig.for_model(
        "t5",
        vocab_size=len(tokenizer),
        d_model=64,
        d_kv=16,
        d_ff=64,
        num_layers=1,
        num_heads=4,
        dropout_rate=0.0,
        decoder_start_token_id=tokenizer.pad_token_id,
    )
    network = transformers.AutoModelForSeq2SeqLM.from_config(config)
    inputs = tokenizer(sources, text_target=targets, padding=True, return_tensors="pt")
    is_padding = inputs["labels"] == tokenizer.pad_token_id
    inputs["labels"].masked_fill_(is_padding, -100)  # the label that the loss ignores
    optimiser = torch.optim.AdamW(network.parameters(), _LEARNING_RATE, fused=True)
    for rows in torch.randint(len(sources), (_STEP_COUNT, _BATCH_SIZE)):
        network(**{name: values[rows] for name, values in inputs.items()}).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    network.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
