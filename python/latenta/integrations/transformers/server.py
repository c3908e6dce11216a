"""transformers' OpenAI-compatible server, with the model on latenta."""

from typing import Any

import torch
from transformers import logging
from transformers.cli.serve import Serve
from transformers.cli.serving.model_manager import ModelLoader

import latenta


class _Loader(ModelLoader):
    """The server sends it to a process of its own, which loads the model and runs it."""

    cache_quant: str | None
    threads: int

    def load_model_and_processor(self, *args: Any, **kwargs: Any) -> Any:
        torch.set_num_threads(self.threads)
        model, processor = super().load_model_and_processor(*args, **kwargs)
        latenta.enable(model, cache_quant=self.cache_quant)
        kernels = latenta.active_isa() if model.device.type == "cpu" else model.device.type
        logging.get_logger("transformers.cli").info(
            f"Attention runs on latenta's {kernels} kernels"
        )
        return model, processor


class Server(Serve):
    """Making one runs it, until it is interrupted. `options` are those of `transformers serve`."""

    def __init__(self, model: str, cache_quant: str | None, **options: Any) -> None:
        self._cache_quant = cache_quant
        super().__init__(model, continuous_batching=True, **options)

    def run(self, *args: Any, **kwargs: Any) -> None:
        loader = _Loader()
        vars(loader).update(vars(self.loader))
        loader.cache_quant, loader.threads = self._cache_quant, torch.get_num_threads()
        self.loader = loader
        super().run(*args, **kwargs)
