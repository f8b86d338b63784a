from importlib.util import find_spec
from typing import Annotated

from pydantic import Field

from mmtlab.utils.errors import InputError
from mmtlab.utils.settings import NonNegativeInt, PositiveInt, validated_dataclass

MAX_SENTENCE_WORDS = 80  # a longer sentence is not trained on, and is translated in parts


@validated_dataclass
class PhraseSettings:
    order: Annotated[int, Field(ge=1, le=6)] = 4  # of the language model
    longest: Annotated[int, Field(ge=1, le=10)] = 7  # the maximum phrase length, in words
    distortion: NonNegativeInt = 6  # the maximum number of source words that a jump can skip
    options: PositiveInt = 5  # translations tried for each source phrase
    stack: PositiveInt = 3  # hypotheses kept for each number of words translated
    rounds: NonNegativeInt = 5  # of tuning


def check_installed() -> None:
    if not find_spec("thot"):
        raise InputError(
            "A phrase-based system needs the extra `phrases`. In mmtlab's directory, run "
            "`pip install '.[phrases]'`."
        )
