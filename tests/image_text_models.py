"""Small random image-text-to-text models, with a tokenizer of single characters."""

import string

import torch

END_TOKEN = "<end_of_utterance>"
_CONTROL_TOKENS = [
    *("<pad>", "<s>", "<unk>", END_TOKEN, "<image>", "<fake_token_around_image>", "<global-img>"),
    *("<start_of_image>", "<end_of_image>"),
    *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
]
_CHAT_TEMPLATE = (
    "<s>{% for message in messages %}{{ message.role }}:"
    "{% for part in message.content ORDER %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ ' ' + part.text }}{% endif %}"
    "{% endfor %}<end_of_utterance>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_LAYERS = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.4,  # large enough for the image to change the outputs
}


def create_tokenizer():
    import tokenizers
    import transformers

    tokens = [*_CONTROL_TOKENS, *string.ascii_letters, *" \n.,:{}äß"]
    model = tokenizers.models.BPE({x: n for n, x in enumerate(tokens)}, [], unk_token="<unk>")
    backend = tokenizers.Tokenizer(model)
    backend.decoder = tokenizers.decoders.Fuse()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 1)]
    )
    backend.add_special_tokens(_CONTROL_TOKENS)
    return transformers.TokenizersBackend(
        tokenizer_object=backend,
        pad_token="<pad>",
        bos_token="<s>",
        unk_token="<unk>",
        eos_token=END_TOKEN,
        extra_special_tokens={
            "image_token": "<image>",
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
        },
    )


def save_image_text_model(directory, model_type, image_last=False, **save_options):
    """`model_type` is idefics3 (SmolVLM's), llava or gemma3."""
    import transformers

    tokenizer = create_tokenizer()
    template = _CHAT_TEMPLATE.replace("ORDER", "| reverse" * image_last).replace(
        "IMAGE", tokenizer.boi_token if model_type == "gemma3" else tokenizer.image_token
    )
    token_ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": tokenizer.eos_token_id}
    text = _LAYERS | token_ids | {"vocab_size": len(tokenizer), "num_key_value_heads": 1}
    vision = _LAYERS | {"image_size": 16, "patch_size": 4}
    square = {"size": {"height": 16, "width": 16}}
    if model_type == "idefics3":
        image_processor = transformers.Idefics3ImageProcessor(
            size={"longest_edge": 32}, max_image_size={"longest_edge": 16}
        )
        processor = transformers.Idefics3Processor(image_processor, tokenizer, 4, template)
        config = transformers.Idefics3Config(
            text_config=text,
            vision_config=vision,
            image_token_id=tokenizer.image_token_id,
            scale_factor=2,
            pad_token_id=0,
        )
    elif model_type == "llava":
        image_processor = transformers.SiglipImageProcessor(**square)
        processor = transformers.LlavaProcessor(image_processor, tokenizer, 4, "default", template)
        processor.num_additional_image_tokens = 1
        config = transformers.LlavaConfig(
            text_config=text, vision_config=vision, image_token_index=tokenizer.image_token_id
        )
    else:
        image_processor = transformers.Gemma3ImageProcessor(**square)
        processor = transformers.Gemma3Processor(image_processor, tokenizer, template, 4)
        config = transformers.Gemma3Config(
            text_config=text | {"head_dim": 8, "tie_word_embeddings": False},
            tie_word_embeddings=False,
            vision_config=vision,
            mm_tokens_per_image=4,
            image_token_index=tokenizer.image_token_id,
            boi_token_index=tokenizer.boi_token_id,
            eoi_token_index=tokenizer.eoi_token_id,
        )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config)
        for parameter in model.parameters():
            if parameter.ndim > 1:  # Gemma 3 initialises its image projection to zero
                torch.nn.init.normal_(parameter, std=_LAYERS["initializer_range"])
    model.generation_config.update(**token_ids)
    model.save_pretrained(directory, **save_options)
    processor.save_pretrained(directory)
    return directory
