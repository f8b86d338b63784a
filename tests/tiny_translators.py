"""Small random `transformers` encoder-decoders, saved with their tokenizers."""

import io
import json
import string

import pytest
import sentencepiece
import torch

transformers = pytest.importorskip("transformers")

LETTERS = ["▁", *string.ascii_letters, ".", ":"]
FAIRSEQ_TOKENS = ["<s>", "<pad>", "</s>", "<unk>", *LETTERS]
MBART_CODES = transformers.models.mbart.tokenization_mbart.FAIRSEQ_LANGUAGE_CODES
NLLB_CODES = ["eng_Latn", "deu_Latn", "fra_Latn", "zho_Hans", "zho_Hant"]
T5_TASKS = {"translation_en_to_de": {"prefix": "to German: "}}


def write_sentencepiece_files(directory, tokens):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([" ".join(LETTERS[1:])]),
        model_writer=(pieces := io.BytesIO()),
        model_type="char",
        minloglevel=2,
    )
    (directory / "pieces").write_bytes(pieces.getvalue())
    (directory / "tokens").write_text(json.dumps({x: index for index, x in enumerate(tokens)}))
    return str(directory / "pieces"), str(directory / "tokens")


def create_tokenizer(family, directory):
    def add_scores(tokens):
        return [(token, -1.0) for token in tokens]

    match family:
        case "t5" | "mt5" | "umt5":
            vocabulary = add_scores(["<pad>", "</s>", "<unk>", *LETTERS])
            return transformers.T5Tokenizer(vocabulary, extra_ids=0)
        case "marian" | "marian_multilingual":
            codes = [">>deu<<", ">>nld<<"] * (family != "marian")
            tokens = ["</s>", "<unk>", *LETTERS, *codes, "<pad>"]
            pieces, tokens = write_sentencepiece_files(directory, tokens)
            return transformers.MarianTokenizer(
                pieces, pieces, tokens, source_lang="en", target_lang="gmw" if codes else "de"
            )
        case "m2m100":
            pieces, tokens = write_sentencepiece_files(directory, FAIRSEQ_TOKENS)
            return transformers.M2M100Tokenizer(tokens, pieces)
        case "nllb":
            vocabulary = {token: index for index, token in enumerate(FAIRSEQ_TOKENS)}
            return transformers.NllbTokenizer(vocabulary, extra_special_tokens=NLLB_CODES)
        case "mbart50":
            return transformers.MBart50Tokenizer(add_scores(FAIRSEQ_TOKENS))
        case "mbart25":
            return transformers.MBartTokenizer(add_scores([*FAIRSEQ_TOKENS, *MBART_CODES]))
    return transformers.T5Tokenizer(add_scores(["<pad>", "</s>", "<unk>", *LETTERS]), extra_ids=0)


def create_config(family, tokenizer):
    size = max(len(tokenizer), *(x + 1 for x in getattr(tokenizer, "id_to_lang_token", [0])))
    ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    if family.endswith("t5"):
        sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 2}
        return transformers.AutoConfig.for_model(
            family,
            vocab_size=size,
            decoder_start_token_id=0,
            task_specific_params=T5_TASKS,
            **sizes | ids,
        )
    parts = {"layers": 2, "attention_heads": 2, "ffn_dim": 24}
    sizes = {f"{side}_{part}": n for side in ("encoder", "decoder") for part, n in parts.items()}
    if family == "fsmt":
        sizes |= {"src_vocab_size": size, "tgt_vocab_size": size, "langs": ["en", "de"]}
    else:
        sizes |= {"vocab_size": size}
    aliases = {"nllb": "m2m_100", "m2m100": "m2m_100", "mbart50": "mbart", "mbart25": "mbart"}
    is_marian = family.startswith("marian")
    return transformers.AutoConfig.for_model(
        "marian" if is_marian else aliases.get(family, family),
        d_model=16,
        init_std=0.3,
        scale_embedding=True,
        max_position_embeddings=128,
        decoder_start_token_id=ids["pad_token_id" if is_marian else "eos_token_id"],
        **sizes | ids | ({} if "m2m" in aliases.get(family, "") else {"forced_eos_token_id": None}),
    )


def save_tiny_translator(family, directory, seed=0, **generation_options):
    """Save an en-de model whose translations differ in length, and return its name."""
    directory.mkdir(parents=True, exist_ok=True)
    (tokenizer := create_tokenizer(family, directory)).save_pretrained(directory)
    torch.manual_seed(seed)
    network = transformers.AutoModelForSeq2SeqLM.from_config(create_config(family, tokenizer))
    with torch.no_grad():
        for name, weight in network.named_parameters():
            if name.endswith(("bias", "norm.weight")):
                weight.add_(0.1 * torch.randn_like(weight))
        # A random model with tied embeddings would repeat its input token.
        decoder = network.get_decoder()
        for name, weight in decoder.named_parameters():
            if name.endswith(("wo.weight", "o.weight", "fc2.weight", "out_proj.weight")):
                weight.mul_(4)
        if family.endswith("t5"):
            network.shared.weight.mul_(0.1 if family == "mt5" else 0.3)
        if hasattr(network, "final_logits_bias"):
            network.final_logits_bias.normal_(std=0.3)
        output_weight = network.get_output_embeddings().weight
        output_weight[tokenizer.eos_token_id] *= 2
        output_weight[len(FAIRSEQ_TOKENS) :] *= 0.3  # language tokens, which decoding drops
    network.generation_config.update(**generation_options)
    network.save_pretrained(directory)
    return str(directory)
