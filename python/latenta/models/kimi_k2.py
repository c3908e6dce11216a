"""Lets transformers load kimi_k2 checkpoints, which are deepseek_v3 ones under another name."""

from types import ModuleType
from typing import Any

from latenta._core.imports import when_imported
from latenta.models.families import ALIASES

_NAME = "kimi_k2"


def _register_config(auto: ModuleType) -> None:
    base: Any = getattr(auto, "PreTrainedConfig", None)  # transformers 4 spells it otherwise.
    if base is None or _NAME in auto.CONFIG_MAPPING:
        return

    class KimiK2Config(base):  # type: ignore[misc]
        """Makes a deepseek_v3 configuration. That class cannot be imported yet at this point."""

        model_type = _NAME
        # A class from outside transformers would override `trust_remote_code=True`.
        __module__ = auto.__name__

        def __new__(cls, **settings: Any) -> Any:
            settings.pop("model_type", None)
            return auto.AutoConfig.for_model(ALIASES[_NAME], **settings)

    auto.AutoConfig.register(_NAME, KimiK2Config)


def _register_conversions(conversions: ModuleType) -> None:
    """Without these, `DeepseekV3ForCausalLM.from_pretrained` would leave the experts random."""
    registered = getattr(conversions, "USER_REGISTERED_MAPPINGS", None)
    if registered is None or conversions.get_checkpoint_conversion_mapping(_NAME) is not None:
        return
    mapping = conversions.get_checkpoint_conversion_mapping(ALIASES[_NAME])
    conversions.register_checkpoint_conversion_mapping(_NAME, mapping)
    registered.discard(_NAME)  # A checkpoint's own code keeps its own tensor names.


def register_kimi_k2() -> None:
    when_imported("transformers.models.auto.configuration_auto", _register_config)
    when_imported("transformers.conversion_mapping", _register_conversions)
