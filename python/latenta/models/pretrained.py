"""A checkpoint in a folder or on the hub, as transformers' own loader finds it."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from latenta._core.arguments import allow, require
from latenta._core.errors import UnsupportedError
from latenta.models.releases import OLDEST, require_release

# Far above any model's. transformers builds lists and modules for each layer before it checks any.
MOST_LAYERS = 1024
_LAYER_COUNT = re.compile(r"(num|encoder|decoder)_\w*layers|depth")


def reason_of(error: BaseException) -> str:
    """One line. transformers hides where a JSON file is invalid, so that is added."""
    reason = " ".join(str(error).split()) or type(error).__name__
    if isinstance(error, KeyError):
        return f"{reason} is missing or unknown"
    if isinstance(error, OSError) and isinstance(error.__context__, ValueError):
        return f"{reason} {reason_of(error.__context__)}"
    return reason


def _layer_counts(settings: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _layer_counts(value)
        elif isinstance(value, int) and _LAYER_COUNT.fullmatch(key):
            yield key, value


def _headers(path: str) -> dict[str, Tensor]:
    from safetensors import safe_open
    from transformers.modeling_utils import load_state_dict, str_to_torch_dtype

    if not path.endswith(".safetensors"):
        return {key: x for key, x in load_state_dict(path, "meta").items() if torch.is_tensor(x)}
    tensors = {}
    with safe_open(path, "pt") as file:
        for key in file.keys():  # noqa: SIM118 (it is no dict)
            header = file.get_slice(key)
            # That table lacks e8m0 scales, so `load_state_dict` would fail on such a file.
            dtype = str_to_torch_dtype.get(header.get_dtype()) or file.get_tensor(key).dtype
            tensors[key] = torch.empty(header.get_shape(), dtype=dtype, device="meta")
    return tensors


def _values(path: str, keys: Collection[str]) -> dict[str, Tensor]:
    from safetensors import safe_open
    from transformers.modeling_utils import load_state_dict

    if not path.endswith(".safetensors"):
        return {key: x for key, x in load_state_dict(path).items() if key in keys}
    with safe_open(path, "pt") as file:
        return {key: file.get_tensor(key) for key in keys}


def _check_values(config: Any) -> None:
    """Of the settings that latenta reads, those that transformers leaves unchecked."""
    if not isinstance(config.architectures or [], list):
        raise ValueError(f"architectures must be a list, got {config.architectures!r}")
    text = config.get_text_config()
    if not hasattr(text, "model_type"):
        raise ValueError(f"text_config must be that of a known model, got {text!r}")
    if (length := getattr(text, "max_position_embeddings", None)) is not None and length < 1:
        raise ValueError(f"max_position_embeddings must be at least 1, got {length}")


class Checkpoint:
    """Reads config.json at once, and fetches the weights only when they are asked for."""

    def __init__(
        self,
        op: str,
        name: str | os.PathLike[str],
        *,
        revision: str | None = None,
        subfolder: str = "",
        variant: str | None = None,
    ) -> None:
        require(op, str, subfolder=subfolder)
        allow(op, str, revision=revision, variant=variant)
        require_release(op, OLDEST)
        self.op, self.name, self._variant = op, os.path.expanduser(name), variant
        self._where: Any = {"revision": revision, "subfolder": subfolder}
        self.label = os.path.join(self.name, subfolder) if subfolder else self.name
        self._check_place()
        self.config = self._read_config()

    @property
    def keywords(self) -> dict[str, Any]:
        """Those with which transformers' `from_pretrained` finds the same files."""
        return {"variant": self._variant, **{name: x for name, x in self._where.items() if x}}

    def file(self, name: str) -> str | None:
        """The local path of one of its files, or None if it has no such file."""
        from transformers.utils.hub import cached_file

        found: str | None = cached_file(
            self.name, name, _raise_exceptions_for_missing_entries=False, **self._where
        )
        return found

    @contextmanager
    def reading(self, what: str) -> Iterator[None]:
        """Adds the file's name to an error. Each library on the way has errors of its own."""
        try:
            yield
        except Exception as error:
            kind = OSError if isinstance(error, OSError) else ValueError
            raise kind(
                f"{self.op}: {what} of {self.label} cannot be loaded: {reason_of(error)}"
            ) from error

    def _check_place(self) -> None:
        from huggingface_hub.errors import HFValidationError
        from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

        if os.path.isfile(self.name):
            raise NotADirectoryError(
                f"{self.op}: {self.name} is a file; give the folder that holds config.json"
            )
        if os.path.isdir(self.name):
            if self._where["revision"] is not None:
                raise ValueError(f"{self.op}: revision must be None, as {self.name} is a folder")
            return
        try:
            validate_repo_id(self.name)
        except HFValidationError:
            raise FileNotFoundError(f"{self.op}: there is no folder {self.name!r}") from None

    def _read_config(self) -> Any:
        from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig
        from transformers.utils.hub import cached_file

        op, label = self.op, self.label
        try:
            has_adapter = self.file("adapter_config.json") is not None
            if not has_adapter and not os.path.isdir(self.name):
                cached_file(self.name, "config.json", **self._where)
        except OSError as error:
            raise OSError(
                f"{op}: there is no folder {label!r}, and the hub did not give its config.json: "
                + " ".join(str(error).split())
            ) from error
        if has_adapter:  # Whether transformers applies it depends on whether peft is installed.
            raise UnsupportedError(
                f"{op}: {label} holds a PEFT adapter (adapter_config.json), which is not "
                "supported; save the result of its merge_and_unload() in a folder of its own"
            )
        if self.file("config.json") is None:
            raise FileNotFoundError(f"{op}: {label} has no config.json")
        with self.reading("config.json"):
            stated, _ = PreTrainedConfig.get_config_dict(self.name, **self._where)
            for key, count in _layer_counts(stated):
                if count > MOST_LAYERS:
                    raise ValueError(f"{key} must be at most {MOST_LAYERS}, got {count}")
            if not isinstance(model_type := stated.get("model_type"), str):
                raise ValueError(f"model_type must be a string, got {model_type!r}")
        if model_type not in CONFIG_MAPPING:
            raise UnsupportedError(
                f"{op}: the model_type {model_type!r} in config.json of {label} is not supported: "
                "this release of transformers lacks it, and latenta runs no checkpoint's own code"
            )
        with self.reading("config.json"):
            config = AutoConfig.from_pretrained(self.name, trust_remote_code=False, **self._where)
            _check_values(config)
        return config

    @cached_property
    def model_class(self) -> Any:
        """The class that saved it, if transformers has that; else the one for its model type."""
        import transformers

        for name in self.config.architectures or ():
            stated = getattr(transformers, name, None)
            if getattr(stated, "config_class", None) is type(self.config):
                return stated
        for mapping in (
            transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
            transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
            transformers.MODEL_MAPPING,
        ):
            if type(self.config) in mapping:
                return mapping[type(self.config)]
        raise UnsupportedError(
            f"{self.op}: transformers has no model for the model_type "
            f"{self.config.model_type!r} in config.json of {self.label}"
        )

    def empty_model(self) -> Any:
        """The model that config.json describes, without memory for its weights."""
        kind, config = self.model_class, deepcopy(self.config)
        config._attn_implementation = "eager"  # Another one may need a package or a GPU.
        with self.reading("config.json"), torch.device("meta"):
            return kind(config)

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """The shape and dtype of each tensor, as one without values, under its stored name."""
        return {key: x for tensors in self._shards.values() for key, x in tensors.items()}

    def read(self, keys: Collection[str]) -> dict[str, Tensor]:
        """Copies, as a mapped tensor would change when its file is written again."""
        found: dict[str, Tensor] = {}
        for path, tensors in self._shards.items():
            if wanted := tensors.keys() & keys:
                with self.reading(os.path.basename(path)):
                    found |= {key: x.clone() for key, x in _values(path, wanted).items()}
        return found

    @cached_property
    def _shards(self) -> dict[str, dict[str, Tensor]]:
        from transformers import modeling_utils

        # Releases that know this format take it before any other file in the folder.
        find_distributed = getattr(modeling_utils, "get_distributed_checkpoint_dir", None)
        if find_distributed and find_distributed(self.name, self._where["subfolder"], None, None):
            raise UnsupportedError(
                f"{self.op}: {self.label} holds a distributed checkpoint (shard-*.safetensors), "
                "which is not supported; load it with transformers, and save it again"
            )
        with self.reading("the weights or their index"):
            paths, _ = modeling_utils._get_resolved_checkpoint_files(
                self.name,
                variant=self._variant,
                gguf_file=None,
                use_safetensors=None,
                user_agent=None,
                is_remote_code=True,  # This keeps it from asking the hub to convert .bin files.
                transformers_explicit_filename=getattr(self.config, "transformers_weights", None),
                download_kwargs=self._where,
            )
        shards = {}
        for path in paths or ():
            name = os.path.basename(path)
            if not os.path.isfile(path):
                raise FileNotFoundError(
                    f"{self.op}: {self.label} lacks the shard {name}, which its index names"
                )
            with self.reading(name):
                shards[path] = _headers(path)
        return shards

    def missing(self, key: str) -> ValueError:
        """The error for a weight that the model needs."""
        similar = next((name for name in self.tensors if name.endswith(f".{key}")), None)
        return ValueError(
            f"{self.op}: {self.label} has no weight {key}, which its config.json asks for"
            + (f"; transformers does not take {similar} for it" if similar else "")
        )
