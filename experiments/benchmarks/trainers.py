"""Each system's training, as `training.py` runs it: SYSTEM PRECISION SIZE CORPUS."""

import itertools
import json
import sys
from contextlib import nullcontext
from pathlib import Path

import torch
from step_timer import StepTimer

SUBWORDS, DROPOUT, WARM_UP_STEPS = 10_000, 0.3, 10
GPU, GPU_STEPS_PER_ROUND = torch.cuda.is_available(), 50
_GRU, _EOLE = ["nmtpytorch float32"], ["eole float32", "eole bfloat16"]
SIZES = {
    "cpu": {"embedding": 128, "hidden": 256, "batch": 64, "steps_per_round": 44, "peers": _GRU},
    "thesis": {"embedding": 620, "hidden": 1024, "batch": 40, "steps_per_round": 3, "peers": _GRU},
    "tiny": {"embedding": 128, "hidden": 256, "batch": 4096, "steps_per_round": 5, "peers": _EOLE},
}


def train_mmtlab(
    precision: str, size: dict, directory: Path, timer: StepTimer, group_address: str = ""
) -> None:
    from mmtlab.models.architectures.factory import build_translator
    from mmtlab.models.spec import ModelSettings, ModelSpec
    from mmtlab.text.subwords import SentencePieceTokenizer
    from mmtlab.training.batches import Examples
    from mmtlab.training.settings import TrainingSettings
    from mmtlab.training.shared_memory_group import (
        choose_process_count,
        join_process_group,
        start_process_group,
    )
    from mmtlab.training.train_state import TrainState
    from mmtlab.utils.hardware import configure_memory_management, select_device, select_precision

    configure_memory_management()
    sources, targets = (
        [list(map(int, line.split())) for line in (directory / language).read_text().splitlines()]
        for language in ("en", "de")
    )
    tokenizer = SentencePieceTokenizer.from_file(directory / "subwords.model")
    special_tokens = tokenizer.special_tokens
    examples = Examples(sources, targets, None, special_tokens)
    architecture, unit = (
        ("gru", "sentences") if size["peers"] is _GRU else ("transformer", "tokens")
    )
    settings = TrainingSettings(batch_size=size["batch"], batch_unit=unit)
    shape = ModelSettings(
        size["embedding"], size["hidden"], dropout=DROPOUT, architecture=architecture
    )
    torch.manual_seed(0)
    model = build_translator(
        ModelSpec("text", shape, SUBWORDS, examples.target_vocabulary_size), special_tokens
    )
    model.initialise_weights()
    model.to(select_device())
    precision = select_precision() if precision == "auto" else precision
    process_count = choose_process_count(model, settings)
    with (
        nullcontext(join_process_group(group_address))
        if group_address
        else start_process_group(process_count, sys.argv) as process_group
    ):
        train_state = TrainState(
            model, settings, precision, len(examples.plan_batches(settings, [0])), process_group
        )
        for epoch in itertools.count():
            for rows in examples.plan_batches(settings, [epoch]):
                train_state.train_step(examples, rows)
                if process_group.is_leader:
                    timer(len(rows), examples.count_target_tokens(rows))


def train_nmtpytorch(_: str, size: dict, directory: Path, timer: StepTimer) -> None:
    import torchvision.models.vgg as vgg

    # Two names have changed since nmtpytorch's day.
    vgg.cfg, torch.Tensor.byte = vgg.cfgs, torch.Tensor.bool
    from nmtpytorch.config import Options
    from nmtpytorch.models import NMT
    from nmtpytorch.optimizer import Optimizer
    from nmtpytorch.utils.data import make_dataloader
    from nmtpytorch.utils.device import DeviceManager
    from nmtpytorch.utils.misc import fix_seed

    device = DeviceManager("gpu" if GPU else "cpu").dev
    fix_seed(1)
    files = {language: directory / language for language in ("en", "de")}
    vocabulary = {language: directory / f"{language}.vocab" for language in files}
    for language, file in files.items():
        words = ["<pad>", "<bos>", "<eos>", "<unk>", *sorted(set(file.read_text().split()))]
        vocabulary[language].write_text(json.dumps({word: n for n, word in enumerate(words)}))
    shape = {
        "direction": "en:Text -> de:Text",
        "emb_dim": size["embedding"],
        "enc_dim": size["hidden"],
        "dec_dim": size["hidden"],
        "att_bottleneck": "hid",  # as narrow as mmtlab's attention; its default is twice as wide
        "tied_emb": "2way",
        "bucket_by": "de",
        **dict.fromkeys(("dropout_emb", "dropout_ctx", "dropout_out"), DROPOUT),
    }
    data = {"train_set": files, "val_set": files}
    model = NMT(Options.from_dict({"model": shape, "data": data, "vocabulary": vocabulary}))
    batches = make_dataloader(model.load_data("train", size["batch"]))
    model.setup()
    model.reset_parameters()
    model.to(device)
    optimiser = Optimizer("adam", model, lr=0.002, gclip=1.0)
    for batch in itertools.chain.from_iterable(itertools.repeat(batches)):
        # Its MainLoop.train_batch, less the logging.
        batch.device(device)
        optimiser.zero_grad()
        output = model(batch)
        (output["loss"] / output["n_items"]).backward()
        optimiser.step()
        timer(batch.size, int(output["n_items"]))


def train_eole(precision: str, size: dict, directory: Path, timer: StepTimer) -> None:
    from eole.bin.run.train import train
    from eole.config.run import TrainConfig
    from eole.trainer import Trainer

    step = Trainer._train_step

    def run_timed_step(trainer, batches, target_tokens, *arguments, **options) -> None:
        step(trainer, batches, target_tokens, *arguments, **options)
        timer(sum(len(batch["tgt"]) for batch in batches), int(target_tokens))

    Trainer._train_step = run_timed_step
    words = {word for side in ("en", "de") for word in (directory / side).read_text().split()}
    (directory / "joint.vocab").write_text("".join(f"{word}\t1\n" for word in sorted(words)))
    model = {
        "architecture": "transformer",
        "layers": 4,
        "heads": 4,
        "hidden_size": size["embedding"],
        "transformer_ff": size["hidden"],
        "share_embeddings": True,
        "share_decoder_embeddings": True,
        "embeddings": {"word_vec_size": size["embedding"]},
    }
    training = {
        "model_path": str(directory / precision),
        "gpu_ranks": [0] * GPU,
        "num_workers": 2 * GPU,
        "compute_dtype": {"float32": "fp32", "bfloat16": "bf16"}[precision],
        "self_attn_backend": "pytorch",
        "batch_type": "tokens",
        "normalization": "tokens",
        "batch_size": size["batch"],
        "bucket_size": 29_000,
        "optim": "adam",
        "learning_rate": 0.0005,
        "max_grad_norm": 1,
        "label_smoothing": 0.1,
        "dropout": [DROPOUT],
        "attention_dropout": [0],
    }
    corpus = {"path_src": str(directory / "en"), "path_tgt": str(directory / "de")}
    vocabulary = {"src_vocab": str(directory / "joint.vocab"), "share_vocab": True}
    train(
        TrainConfig(data={"corpus": corpus}, model=model, training=training, seed=1, **vocabulary)
    )


if __name__ == "__main__":
    system, precision, size_name, corpus, *group_address = sys.argv[1:]
    sys.stdout = sys.stderr  # the peers print
    trainer = {"mmtlab": train_mmtlab, "nmtpytorch": train_nmtpytorch, "eole": train_eole}[system]
    size = SIZES[size_name]
    timer = StepTimer(GPU_STEPS_PER_ROUND if GPU else size["steps_per_round"], WARM_UP_STEPS)
    trainer(precision, size, Path(corpus), timer, *group_address)
