from vllm.logger import init_logger

# vLLM shows only the loggers under its own name.
_logger = init_logger("vllm.latenta")


def say_once(message: str) -> None:
    _logger.info_once(f"latenta {message}.")
