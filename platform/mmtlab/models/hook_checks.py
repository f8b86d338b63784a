"""Rejects a plugin with a misspelt hook or a wrong output shape, before it is trained.

Loading a bundle runs neither check: a trained model needs exactly the code that trained it.
"""

import ast
import functools
import inspect
from collections.abc import Callable, Iterator
from difflib import get_close_matches
from typing import Any

import torch
from torch import Tensor

from mmtlab.models.architectures.factory import build_translator
from mmtlab.models.fusion.base import Fusion, TrainingBatch
from mmtlab.models.fusion.registry import find_variant
from mmtlab.models.plugins import get_variant_plugin
from mmtlab.models.spec import ModelSpec
from mmtlab.models.training_hooks import HookInputs, run_training_hooks
from mmtlab.text.tokenizer import SpecialTokens
from mmtlab.utils.errors import InputError

_HOOKS = [name for name in vars(Fusion) if name[0] != "_" and callable(getattr(Fusion, name))]
_MIN_SIMILARITY = 0.8  # difflib's ratio
# All different, so that a transposed or broadcast axis is detected.
_BATCH_SIZE, _GLOBAL_BATCH_SIZE, _SOURCE_LENGTH, _TARGET_LENGTH, _BEAM_WIDTH = 3, 9, 7, 5, 4


def check_hook_names(variant: str) -> None:
    """Raise `InputError` for an uncalled plugin method whose name is similar to a hook's."""
    if not (plugin := get_variant_plugin(variant)):
        return
    classes = find_variant(variant).fusion.__mro__
    used_names = {name for source in plugin.sources for name in _list_used_names(ast.parse(source))}
    used_names |= {name for cls in classes if not plugin.defines_class(cls) for name in vars(cls)}
    for cls in filter(plugin.defines_class, classes):
        for name, method in vars(cls).items():
            if name[0] == "_" or name in used_names or not inspect.isfunction(method):
                continue
            for hook in get_close_matches(name.lower(), _HOOKS, 1, _MIN_SIMILARITY):
                if hook not in vars(cls):
                    raise InputError(
                        f"{_format_location(method)}: {cls.__name__}.{name} is not a hook, and "
                        f"nothing calls it. Did you mean {hook}? Otherwise name it _{name}."
                    )


def _list_used_names(node: ast.AST, function_name: str = "") -> Iterator[str]:
    """Yield the attribute names in `node`, except for a function's references to its own name."""
    if isinstance(node, ast.Attribute) and node.attr != function_name:
        yield node.attr
    for child in ast.iter_child_nodes(node):
        yield from _list_used_names(
            child, node.name if isinstance(node, ast.FunctionDef) else function_name
        )


def check_hook_outputs(spec: ModelSpec, special_tokens: SpecialTokens) -> None:
    """Run a plugin's model on a synthetic batch. Raise `InputError` for a wrong output shape."""
    if not get_variant_plugin(spec.variant):
        return
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            _run_checked_model(spec, special_tokens)
    except InputError:
        raise
    except Exception:  # the plugin may need a GPU; training reports any error that is real
        return


def _run_checked_model(spec: ModelSpec, special_tokens: SpecialTokens) -> None:
    model = build_translator(spec, special_tokens).eval()
    for hook in filter(find_variant(spec.variant).overrides_hook, _HOOKS):
        method = getattr(model.fusion, hook)
        setattr(model.fusion, hook, functools.partial(_call_hook, model.fusion, hook, method))
    source = torch.full((_BATCH_SIZE, _SOURCE_LENGTH), special_tokens.start_id)
    source[-1, -2:] = special_tokens.pad_id
    target = torch.full((_BATCH_SIZE, _TARGET_LENGTH + 1), special_tokens.start_id)
    image_shape = spec.image_shape or spec.training_image_shape
    global_features = torch.rand(_GLOBAL_BATCH_SIZE, *image_shape) if image_shape else None
    features = None if global_features is None else global_features[:_BATCH_SIZE]
    hook_inputs = HookInputs.from_features(
        global_features, _GLOBAL_BATCH_SIZE, list(range(_BATCH_SIZE)), (0, 0), model.device
    )
    run_training_hooks(model, source, target, features, hook_inputs)
    features = features if spec.image_shape else None
    state = model.encode_source(source, features)
    _, state = model.decode_step(state, torch.full((_BATCH_SIZE, 1), special_tokens.start_id))
    state = state.reorder_hypotheses(torch.zeros(_BATCH_SIZE, _BEAM_WIDTH, dtype=torch.long))
    model.decode_step(state, torch.full((_BATCH_SIZE, _BEAM_WIDTH), special_tokens.start_id))


def _call_hook(fusion: Fusion, hook: str, method: Callable[..., Any], *inputs: Any) -> Any:
    output = method(*inputs)
    first_input = inputs[0].annotations if isinstance(inputs[0], TrainingBatch) else inputs[0]
    if expected := _describe_violation(fusion, hook, first_input, output):
        raise InputError(
            f"{_format_location(method)}: {type(fusion).__name__}.{hook} returned "
            f"{_describe_value(output)} for an input of shape {tuple(first_input.shape)}. "
            f"Expected {expected}."
        )
    return output


def _describe_violation(fusion: Fusion, hook: str, first_input: Tensor, output: Any) -> str | None:
    """Describe what `hook` must return, or return None if `output` conforms."""
    batch_size, *_, width = shape = tuple(first_input.shape)
    if hook == "source_embeddings":
        width += fusion.extra_source_width
        if _is_masked_sequence(output, batch_size, width):
            return None
        return (
            f"embeddings of shape ({batch_size}, time, {width}), with extra_source_width="
            f"{fusion.extra_source_width}, and a boolean mask of shape ({batch_size}, time)"
        )
    if hook == "encoder_output" and isinstance(output, tuple | list):
        if _is_masked_sequence(output, batch_size, width) and output[1].any(1).all():
            return None
        return (
            f"annotations of shape ({batch_size}, time, {width}), and a boolean mask of shape "
            f"({batch_size}, time) with a true value in each row"
        )
    if hook == "select_masked_tokens" and getattr(output, "dtype", None) != torch.bool:
        return f"a boolean tensor of shape {shape}"
    if hook == "decoder_memory" and not isinstance(output, Tensor):
        is_indexable = hasattr(output, "__getitem__") and not isinstance(
            output, tuple | list | dict
        )
        return None if is_indexable else "a value of which [rows] selects sentences"
    if hook in ("see", "decoder_memory"):
        has_rows = isinstance(output, Tensor) and output.shape[:1] == (batch_size,)
        return None if has_rows else f"a tensor of shape ({batch_size}, ...)"
    detail = ""
    if hook == "decoder_context":
        shape = (*shape[:-1], width + fusion.extra_context_width)
        detail = f", with extra_context_width={fusion.extra_context_width}"
    elif hook == "encoder_output":
        detail = ", or a tuple of other annotations and their mask"
    elif hook == "compute_loss_term":
        shape, detail = (batch_size,), ", a loss for each sentence"
    has_shape = isinstance(output, Tensor) and output.shape == shape
    return None if has_shape else f"shape {shape}{detail}"


def _is_masked_sequence(output: Any, batch_size: int, width: int) -> bool:
    match output:
        case [Tensor() as values, Tensor(dtype=torch.bool, shape=(rows, length))]:
            return bool(rows == batch_size and values.shape == (rows, length, width))
    return False


def _describe_value(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_describe_value, value))})"
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} of shape {tuple(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"


def _format_location(method: Callable[..., Any]) -> str:
    code = inspect.unwrap(method).__code__
    return f"{code.co_filename}, line {code.co_firstlineno}"
