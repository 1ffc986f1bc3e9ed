"""`despina trtllm-serve`: that program's flags and defaults, as despina's settings."""

import logging

from despina.api.ports import Endpoint, Endpoints
from despina.cli.foreign_flags import Parser
from despina.cli.lifecycle import ServerSettings
from despina.cli.targets import Checkpoint, engine_settings
from despina.errors import StartupError

_LIMITS = "max_batch_size", "max_num_tokens", "max_seq_len"
_ONLY_ONE = [
    ("--tp_size", "--tensor_parallel_size"),
    ("--pp_size", "--pipeline_parallel_size"),
    ("--max_beam_width",),
]
_FRACTION = "--kv_cache_free_gpu_memory_fraction"
_LOG_LEVELS = dict.fromkeys(["trace", "debug", "verbose"], logging.DEBUG) | {
    "info": logging.INFO,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "internal_error": logging.ERROR,
}


def _parser() -> Parser:
    parser = Parser("despina trtllm-serve", "Serve a checkpoint, with trtllm-serve's flags.")
    add = parser.add_argument
    add("model", metavar="MODEL")
    add("--host", default="localhost")
    add("--port", type=int, default=8000)
    add("--tokenizer")
    add("--log_level", type=str.lower, choices=_LOG_LEVELS, default="info")
    for name in _LIMITS:
        add(f"--{name}", type=int)
    add(_FRACTION, "--free_gpu_memory_fraction", dest="fraction", type=float, default=0.9)
    for flags in _ONLY_ONE:
        add(*flags, dest=flags[0], type=int, default=1, metavar="1")
    add("--trust_remote_code", action="store_true", help="no checkpoint's code is ever run")
    add(
        "--fail_fast_on_attention_window_too_large", "--enable_chunked_prefill", action="store_true"
    )
    parser.ignore(["--backend", "--num_postprocess_workers", "--gpus_per_node"])
    parser.object_to(
        ["--extra_llm_api_options", "--config"], "give its settings as flags.", fatal=True
    )
    return parser


def read_settings(arguments: list[str]) -> ServerSettings:
    if arguments[:1] in (["disaggregated"], ["disaggregated_mpi_worker"], ["mm_embedding_serve"]):
        raise StartupError(f"`trtllm-serve {arguments[0]}` is not supported. Serve one model.")
    given = _parser().read(arguments[arguments[:1] == ["serve"] :])
    for flag, *_ in _ONLY_ONE:
        if getattr(given, flag) != 1:
            raise StartupError(f"{flag} must be 1: no other value is supported.")
    engine = engine_settings(
        {name: getattr(given, name) for name in _LIMITS} | {"gpu_memory_fraction": given.fraction},
        {name: f"--{name}" for name in _LIMITS} | {"gpu_memory_fraction": _FRACTION},
    )
    return ServerSettings(
        target=Checkpoint(given.model, engine, None, given.tokenizer),
        endpoints=Endpoints(http=Endpoint(given.host, given.port, "--host", "--port")),
        log_level=_LOG_LEVELS[given.log_level],
    )
