"""A plain `generate` loop in file order, as `hub_translator.py` runs it: MODEL BEAM FILE OUTPUT."""

import sys
from itertools import batched
from pathlib import Path

from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

name, beam, source_file, output_file = sys.argv[1:]
tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForSeq2SeqLM.from_pretrained(name)
translations = []
for batch in batched(Path(source_file).read_text().splitlines(), 32):
    prompts = [f"translate English to German: {line}" for line in batch]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    tokens = model.generate(**inputs, num_beams=int(beam), max_new_tokens=128)
    translations += tokenizer.batch_decode(tokens, skip_special_tokens=True)
Path(output_file).write_text("\n".join(translations) + "\n")
