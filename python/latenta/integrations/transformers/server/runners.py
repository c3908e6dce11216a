"""What runs in the model's process: transformers' runners, with a sampler for each request."""

from collections.abc import Callable
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import torch
from transformers import DynamicCache, GenerationConfig, LogitsProcessorList, logging
from transformers.cli.serving import model_manager
from transformers.cli.serving.utils import CBGenerateRunner, GenerateRunner, decision_pipeline

import latenta
from latenta.integrations.transformers.batch_settings import check_search, per_request, prepend
from latenta.integrations.transformers.scheduler import PROMPT_STEP, running_alone
from latenta.integrations.transformers.server.sampling import Sampler, Sampling

logger = logging.get_logger("transformers.cli")


class Loader(model_manager.ModelLoader):
    """The server sends it to a process of its own, which calls `load` and runs the model."""

    def __init__(
        self, checkpoint: str, config: Any, load: Callable[[], Any], device: str, **options: Any
    ) -> None:
        """`options` go to `latenta.enable`."""
        super().__init__(device)
        self.checkpoint, self.config, self.load, self.options = checkpoint, config, load, options
        self.threads = torch.get_num_threads()

    def load_config(self, model_id: str) -> Any:
        return self.config, GenerationConfig()  # `Runner.describe` gives the checkpoint's.

    def load_processor(self, model_id: str) -> Any:
        return super().load_processor(self.checkpoint)

    def load_model_and_processor(self, model_id: str, *args: Any, **kwargs: Any) -> Any:
        torch.set_num_threads(self.threads)
        logging.disable_progress_bar()
        logger.info(f"Loading {self.checkpoint}")
        model = self.load().to(self.device)
        check_search(model.generation_config, num_return_sequences=1)
        latenta.enable(model, **self.options)
        kernels = latenta.active_isa() if model.device.type == "cpu" else model.device.type
        dtype = str(model.dtype).removeprefix("torch.")
        logger.info(f"The model runs in {dtype}, on latenta's {kernels} kernels")
        # transformers has no setting for these classes. This process runs nothing else.
        vars(model_manager).update(GenerateRunner=Runner, CBGenerateRunner=BatchRunner)
        return model, self.load_processor(model_id)


class Runner(GenerateRunner):
    """Runs one request at a time."""

    def __init__(self, model: Any, *args: Any) -> None:
        # The samplers apply the checkpoint's settings, so the model must not apply them again.
        self.defaults = model.generation_config
        model.generation_config = GenerationConfig(do_sample=False)
        super().__init__(model, *args)

    def describe(self, request_id: int, stream: bool) -> None:
        self.send_results([], [], [(request_id, self.defaults)])

    def options_of(self, inputs: dict[str, Any], sampling: Sampling) -> tuple[Sampler, Any]:
        prompt = torch.as_tensor(inputs["input_ids"]).reshape(1, -1)
        limits = {
            name: getattr(sampling.config, name) for name in ("max_new_tokens", "eos_token_id")
        }
        return Sampler(self.model, sampling, prompt), limits

    def generate(
        self, request_id: int, inputs: dict[str, Any], sampling: Any, stream: bool
    ) -> None:
        sampler, limits = self.options_of(inputs, sampling)
        options = {"logits_processor": LogitsProcessorList([sampler]), **limits}
        super().generate(request_id, inputs, options, stream)


def _sample(state: Any, ids: Any, scores: Any) -> Any:
    return state.logit_processor_kwargs["sampler"](ids, scores)


class BatchRunner(Runner, CBGenerateRunner):
    """Runs requests with continuous batching, except those with a seed.

    The rounding of a matrix product depends on its number of rows, and in 16 bits that is enough
    to change a token. So a request with a seed runs alone, in steps between those of the batch.
    """

    def _start_continuous_batching(self, model: Any, *args: Any) -> Any:
        def start(**options: Any) -> Any:
            greedy = GenerationConfig(do_sample=False, eos_token_id=-1)
            manager = model.init_continuous_batching(greedy, **options)
            prepend(manager, per_request(_sample, sampler=Sampler))
            return manager

        starter: Any = SimpleNamespace(init_continuous_batching=start)
        return super()._start_continuous_batching(starter, *args)

    def _build_continuous_batching_kwargs(self, generation_kwargs: Any) -> Any:
        return generation_kwargs

    def generate(
        self, request_id: int, inputs: dict[str, Any], sampling: Any, stream: bool
    ) -> None:
        sampler, limits = self.options_of(inputs, sampling)
        if sampling.seed is None:
            options = {"sampler": sampler, **limits}
            CBGenerateRunner.generate(self, request_id, inputs, options, stream)
        else:
            self.count_tokens(prompt=sampler.start)
            self.submit(request_id, self._alone, (inputs["input_ids"], sampler, limits), stream)

    def _alone(
        self, model: Any, _: Any, prompt: list[int], sampler: Sampler, limits: Any, streamer: Any
    ) -> None:
        with ExitStack() as stack:

            def let_the_batch_step(ids: Any, scores: Any) -> Any:
                turn.close()
                turn.enter_context(self.manager.pause())
                return scores

            running_alone.add(sampler)
            stack.callback(running_alone.discard, sampler)
            turn = stack.enter_context(ExitStack())
            turn.enter_context(self.manager.pause())
            ids, cache = (
                torch.tensor([prompt], device=model.device),
                DynamicCache(config=model.config),
            )
            # The steps are the same whatever else runs, so they cannot change the answer.
            for end in range(PROMPT_STEP, len(prompt) if ids.is_cpu else 0, PROMPT_STEP):
                with torch.no_grad():
                    model(ids[:, end - PROMPT_STEP : end], cache=cache, logits_to_keep=1)
                let_the_batch_step(None, None)
            model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                logits_processor=LogitsProcessorList([sampler, let_the_batch_step]),
                streamer=streamer,
                cache=cache,
                **limits,
            )


def longest_question(model: Any, processor: Any, request: dict[str, Any]) -> int:
    """The number of tokens in the longest prompt that a request to /v1/systemone makes."""
    prompts = decision_pipeline(model, processor, None).preprocess(request)["prompts"]
    return int(max(inputs["input_ids"].shape[-1] for inputs, _ in prompts))
