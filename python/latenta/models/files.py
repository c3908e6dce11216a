"""One layer's weights from a checkpoint's files, without the rest of the model."""

import os
from typing import Any

from torch import Tensor

from latenta._core.arguments import VALUE_DTYPES, require_count
from latenta._core.errors import UnsupportedError
from latenta.models.checkpoint_forms import refuse_foreign_forms
from latenta.models.checkpoints import weights_of_tensors
from latenta.models.families import family_named, is_known
from latenta.models.pretrained import Checkpoint
from latenta.weights.mla import MLAWeights

_OWN_DTYPE = ("indexer.weights_proj.weight", "_ape")


def weights_of_files(
    name: str | os.PathLike[str],
    layer: int,
    revision: str | None,
    subfolder: str,
    variant: str | None,
) -> MLAWeights:
    op = "MLAWeights.from_pretrained"
    if not isinstance(name, str | os.PathLike):
        raise TypeError(f"{op}: checkpoint must be a str or a Path, got {type(name).__name__}")
    require_count(op, 0, layer=layer)
    checkpoint = Checkpoint(op, name, revision=revision, subfolder=subfolder, variant=variant)
    family_named(op, checkpoint.config.get_text_config().model_type)
    model = checkpoint.empty_model()
    layers = [(f"{path}.", module) for path, module in model.named_modules() if is_known(module)]
    if layer >= len(layers):
        raise ValueError(
            f"{op}: layer must be below {len(layers)}, the number of MLA layers that config.json "
            f"of {checkpoint.label} describes, got {layer}"
        )
    prefix, attention = layers[layer]
    tensors = _tensors_under(prefix, checkpoint, model)
    refuse_foreign_forms(op, tensors, "")
    for key in (expected := attention.state_dict(prefix=prefix)):
        if key not in tensors:
            raise checkpoint.missing(key)
    tensors |= _in_one_dtype({key: tensors[key] for key in expected})
    return weights_of_tensors(op, tensors, checkpoint.config, prefix, attention.layer_idx)


def _in_one_dtype(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The plain projections, widened if their dtypes differ. An indexer's head weights may."""
    plain = {
        key: x
        for key, x in tensors.items()
        if x.dim() == 2 and x.dtype in VALUE_DTYPES and not key.endswith(_OWN_DTYPE)
    }
    is_mixed = len({x.dtype for x in plain.values()}) > 1
    return {key: x.float() for key, x in plain.items()} if is_mixed else {}


def _tensors_under(prefix: str, checkpoint: Checkpoint, model: Any) -> dict[str, Tensor]:
    """One module's tensors, under the names that transformers' loader gives them."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    mapping, base = get_model_conversion_mapping(model), f"{model.base_model_prefix}."
    renamings = [x for x in mapping if isinstance(x, WeightRenaming)]
    converters = [x for x in mapping if isinstance(x, WeightConverter)]
    expected = model.state_dict()
    sources: dict[str, str] = {}
    for stored in checkpoint.tensors:
        key, converter = rename_source_key(stored, renamings, converters)
        if stored in expected and key not in expected:
            key, converter = stored, None
        # transformers adds or drops the base model's prefix, but only for tensors that it expects.
        key = next((x for x in (base + key, key.removeprefix(base)) if x.startswith(prefix)), key)
        if not key.startswith(prefix):
            continue
        if converter is not None:
            raise UnsupportedError(
                f"{checkpoint.op}: '{stored}' is not supported, as transformers rearranges its "
                "values; load the model, and call MLAWeights.from_module"
            )
        if sources.setdefault(key, stored) != stored:
            raise ValueError(
                f"{checkpoint.op}: {checkpoint.label} holds {key} twice, as '{sources[key]}' and "
                f"as '{stored}'"
            )
    values = checkpoint.read(set(sources.values()))
    return {key: values[stored] for key, stored in sources.items()}
