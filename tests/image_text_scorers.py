"""Small random image-text models for visual guidance, saved with their processors."""

import torch

from tiny_translators import LETTERS, transformers


def save_tiny_scorer(directory, model_type="siglip"):
    """Save a model whose tokens are letters, and return its name."""
    vocabulary = [(token, -1.0) for token in ("<pad>", "</s>", "<unk>", *LETTERS)]
    transformers.T5Tokenizer(vocabulary, extra_ids=0).save_pretrained(directory)
    transformers.SiglipImageProcessor(size={"height": 8, "width": 8}).save_pretrained(directory)
    sizes = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    token_ids = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=dict(
            vocab_size=len(vocabulary), max_position_embeddings=96, **token_ids | sizes
        ),
        vision_config=dict(image_size=8, patch_size=4, **sizes),
    )
    torch.manual_seed(0)
    network = transformers.AutoModel.from_config(config)
    with torch.no_grad():
        for weight in network.parameters():
            if weight.ndim > 1:
                weight.normal_(std=0.5)
        network.logit_scale.fill_(4)
    network.save_pretrained(directory)
    return str(directory)
