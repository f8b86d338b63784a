"""The instruction that an image-text-to-text model gets with each source sentence."""

from mmtlab.corpus.parallel import Pair
from mmtlab.utils.errors import InputError

SOURCE_PLACEHOLDER = "{source}"
# The source is last, so that everything before it is computed once per image.
DEFAULT_PROMPT = (
    "Translate this {source_language} sentence about the image into {target_language}. "
    "Answer with the {target_language} translation only.\n{source}"
)


def create_prompt_template(prompt: str | None, pair: Pair) -> str:
    """Fill in the languages of `prompt`. Braces that are not a placeholder remain as they are."""
    template = DEFAULT_PROMPT if prompt is None else prompt
    if SOURCE_PLACEHOLDER not in template:
        raise InputError(
            f"--prompt {template!r} lacks {SOURCE_PLACEHOLDER}, which stands for the sentence. It "
            "can also use {source_language} and {target_language}."
        )
    for name, code in (("{source_language}", pair.source), ("{target_language}", pair.target)):
        if name in template:
            template = template.replace(name, _get_language_name(code))
    return template


def _get_language_name(code: str) -> str:
    from babel import Locale  # installed with transformers, by the extra `probes`

    if name := Locale("en").languages.get(code):
        return str(name)
    raise InputError(
        f"The language {code!r} has no known English name. Name both languages in --prompt."
    )
