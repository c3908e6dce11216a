"""Checks that a checkpoint's tensors fit its config.json, before memory is spent on either.

transformers would fill a missing weight with random values, drop an unknown one, and only warn.
"""

import io
from collections.abc import Collection, Mapping
from contextlib import redirect_stderr
from typing import Any

import torch
from torch import Tensor

from latenta._core.errors import UnsupportedError
from latenta.models.checkpoints import IDLE
from latenta.models.pretrained import Checkpoint


def check_complete(checkpoint: Checkpoint) -> set[str]:
    """Returns the names of the tensors outside the model's modules, such as an MTP layer's."""
    from transformers.quantizers.auto import AutoHfQuantizer

    config, tensors = checkpoint.config, checkpoint.tensors
    stated = getattr(config, "quantization_config", None)
    stated = stated or getattr(config.get_text_config(), "quantization_config", None)
    with checkpoint.reading("quantization_config in config.json"):
        is_quantised = stated and AutoHfQuantizer.supports_quant_method(stated)
    model = checkpoint.empty_model()
    is_packed = any(x.dtype in (torch.int8, torch.uint8) for x in tensors.values())
    if stated and is_quantised and (is_packed or stated.get("quant_method") != "fp8"):
        # Only its quantiser knows its names and shapes, but a weight takes at least one bit.
        count, size = model.num_parameters(), sum(x.nbytes for x in tensors.values())
        if count > 8 * size:
            raise ValueError(
                f"{checkpoint.op}: {checkpoint.label} does not fit its config.json, which asks for "
                f"{count:,} weights: the files hold {size:,} bytes"
            )
        return set()
    if is_quantised:
        tensors = _without_scales(checkpoint, model.state_dict().keys())
    report = _dry_run(model, tensors)
    check_report(checkpoint, report)
    unused = {key for key in report["unexpected_keys"] if not IDLE.fullmatch(key)}
    modules = dict(model.named_modules())
    for key in sorted(unused):
        if _is_beside_a_weight(key, modules):
            raise UnsupportedError(
                f"{checkpoint.op}: {checkpoint.label} holds {key}, which transformers would pass "
                "over, as its config.json has no place for it"
            )
    return unused


def check_report(checkpoint: Checkpoint, report: Mapping[str, Any]) -> None:
    """`report` is the loading info of transformers' loader."""
    unfit = f"{checkpoint.op}: {checkpoint.label} does not fit its config.json"
    for key, found, expected in sorted(report["mismatched_keys"]):
        raise ValueError(f"{unfit}: {key} has shape {list(found)}, not {list(expected)}")
    for key in sorted(report.get("conversion_errors", ())):
        raise ValueError(f"{unfit}: a part of {key} is missing, or has another shape")
    for key in sorted(report["missing_keys"]):
        raise checkpoint.missing(key)


def _without_scales(checkpoint: Checkpoint, expected: Collection[str]) -> dict[str, Tensor]:
    """Apart from its scales, an fp8 checkpoint has the names and shapes of a plain one."""
    tensors = checkpoint.tensors
    scales = {name for name in tensors if "scale" in name.rpartition(".")[2]} - set(expected)
    scaled = {name.rpartition(".")[0] for name in scales}
    codes = {name for name, x in tensors.items() if x.dtype == torch.float8_e4m3fn} - scales
    for name in sorted(codes):
        if name.rpartition(".")[0] not in scaled:
            raise checkpoint.missing(f"{name}_scale_inv")
    owners = {name.rpartition(".")[0] for name in codes}
    return {
        name: x
        for name, x in tensors.items()
        if name not in scales or name.rpartition(".")[0] not in owners
    }


def _dry_run(model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Runs transformers' loader on tensors without values."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import convert_and_load_state_dict_in_model
    from transformers.modeling_utils import LoadStateDictConfig

    empty = {name: torch.empty(x.shape, device="meta") for name, x in tensors.items()}
    mapping: Any = get_model_conversion_mapping(model)
    settings = LoadStateDictConfig(device_map={"": "meta"}, weight_mapping=mapping)
    with redirect_stderr(io.StringIO()):  # Its progress bar would claim to load the weights.
        report, _ = convert_and_load_state_dict_in_model(model, empty, settings)
    for pair in map(set, model.all_tied_weights_keys.items()):
        if not pair <= report.missing_keys:
            report.missing_keys -= pair
    model._adjust_missing_and_unexpected_keys(report)
    return dict(vars(report))


def _is_beside_a_weight(key: str, modules: Mapping[str, Any]) -> bool:
    """Whether the nearest module above it is an attention, or has weights of its own."""
    owner = key
    while owner not in modules:
        owner = owner.rpartition(".")[0]
    if key.startswith(f"{owner}.indexer."):  # A layer that shares indices needs none of these.
        return False
    has_weights = next(modules[owner].parameters(recurse=False), None) is not None
    return has_weights or hasattr(modules[owner], "o_proj")
