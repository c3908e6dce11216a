"""One layer's weights from a checkpoint's files, without the rest of the model."""

import re
from pathlib import Path

from latenta._core.arguments import require_count
from latenta._core.provided import provide
from latenta.models.checkpoints import weights_of_tensors
from latenta.weights.mla import MLAWeights

# The name of a layer's attention; longcat_flash has two in each of its blocks.
_LAYER = re.compile(r"(.*layers\.\d+\.self_attn\.(?:\d+\.)?)kv_b_proj\..*")


@provide
def weights_of_files(checkpoint: str | Path, layer: int) -> MLAWeights:
    from huggingface_hub import snapshot_download
    from safetensors import safe_open
    from transformers import PreTrainedConfig

    op = "MLAWeights.from_pretrained"
    require_count(op, 0, layer=layer)
    folder = Path(checkpoint)
    if not folder.is_dir():
        folder = Path(
            snapshot_download(str(checkpoint), allow_patterns=["*.json", "*.safetensors"])
        )
    config, _ = PreTrainedConfig.get_config_dict(folder)
    files = [safe_open(path, "pt") for path in sorted(folder.glob("model*.safetensors"))]
    homes = {name: file for file in files for name in file.keys()}  # noqa: SIM118 (it is no dict)
    prefixes = sorted(
        {found[1] for name in homes if (found := _LAYER.fullmatch(name))},
        key=lambda prefix: [int(x) for x in re.findall(r"\d+", prefix)],
    )
    if layer >= len(prefixes):
        raise ValueError(
            f"{op}: layer must be below {len(prefixes)}, the number of MLA layers in the "
            f"model*.safetensors of {checkpoint}, got {layer}"
        )
    prefix = prefixes[layer]
    tensors = {
        name: file.get_tensor(name) for name, file in homes.items() if name.startswith(prefix)
    }
    return weights_of_tensors(op, tensors, config, prefix, None)
