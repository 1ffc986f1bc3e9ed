"""The flags of `vllm serve` that despina has no option for. A declared option takes precedence.

They are those of vLLM 0.36, and older ones that linger in scripts.
"""

from collections.abc import Sequence
from fnmatch import fnmatchcase

# Tuning, diagnostics, and what is always on here. None changes an answer or admits anyone.
_HARMLESS = """
    enforce-eager seed max-logprobs model-impl config-format tokenizer-mode renderer-num-workers
    allow-deprecated-quantization use-fp64-gumbel skip-tokenizer-init enable-prompt-embeds
    enable-prompt-token-ids sleep-* enable-cumem-allocator enable-trace-replay
    enable-nccl-comm-suspend checkpoint-prepare-on-startup safetensors-* shuffle-safetensors-files
    model-loader-extra-config ignore-patterns use-tqdm-on-load release-weight-page-cache
    pt-load-map-location max-parallel-loading-workers

    *-backend *mamba* *replayssm* attention-config ac kernel-config compilation-config cc O O[0-3]
    optimization-level performance-mode *cudagraph* cuda-graph-sizes max-seq-len-to-capture
    ir-op-priority enable-flashinfer-autotune monokernel additional-config disable-cascade-attn
    spec-* speculative-* num-speculative-tokens structured-outputs-config
    guided-decoding-*

    master-addr master-port *-timeout-seconds numa-* *dcp* cp-kv-cache-interleave-size
    decode-context-parallel-size prefill-context-parallel-size pcp data-parallel-size-local dpl
    data-parallel-address dpa data-parallel-rpc-port dpp dpb data-parallel-supervisor-port dp-*
    enable-ep-weight-filter *elastic-ep* *eplb*
    expert-placement-strategy enable-hc-sp enable-batch-sharded-sampling *dbo* ubatch-size
    enable-shm-tensor-arena ray-* disable-nccl-for-dp-synchronization disable-custom-all-reduce
    *fault-tolerance* watchdog-config api-server-count asc disable-frontend-multiprocessing

    block-size swap-space num-gpu-blocks-override enable-extensible-kv-cache prefix-*
    kv-cache-dtype-skip-layers kv-sharing-fast-prefill swa-bounded-replay
    calculate-kv-scales *offload-* disable-hybrid-kv-cache-manager ec-events-config

    max-num-scheduled-tokens max-num-active-seqs max-num-queued-* max-*-kv-loads* long-prefill-*
    max-*-partial-prefills pp-microbatch-min-tokens scheduling-policy scheduler-reserve-full-isl
    enable-chunked-prefill watermark prefill-* enable-prefill-hold cache-aware-* async-scheduling*
    stream-interval num-scheduler-steps use-v2-block-manager

    mm-* *-mm-input enable-mm-embeds skip-mm-profiling interleave-mm-strings
    disable-mm-preprocessor-cache media-io-kwargs video-pruning-*
    encoder-cache-size trust-request-*

    enable-lora* max-*loras max-*lora-* lora-dtype lora-split-k-reduction fully-sharded-loras
    specialize-active-lora enable-*-lora enable-*-loras enable-mixed-moe-lora-format

    enable-reasoning chat-template-content-format cohere-* enable-prompt-tokens-details
    enable-force-include-usage enable-tokenizer-info-endpoint max-tokenize-tokens fingerprint-*
    sse-keep-alive-interval enable-request-id-headers disable-fastapi-docs enable-offline-docs
    enable-flash-late-interaction endpoint-plugin-stop-timeout enable-ssl-refresh
    allow-credentials allowed-methods allowed-headers enable-scale-out

    logging-config log-level log-config-file log-error-stack max-log-len disable-log-*
    enable-log-* enable-logging-iteration-details aggregate-engine-logging *uvicorn*
    disable-access-log-* *metrics* enable-server-load-tracking
    collect-detailed-traces custom-histogram-buckets enable-layerwise-nvtx-tracing jit-monitor-*
    profiler-config fail-on-environ-validation
"""

# These are harmless at the given values, and refused at any other.
_ONLY = {
    "nnodes n": ("1",),
    "node-rank r": ("0",),
    "convert": ("auto", "none"),
    "logprobs-mode": ("raw_logprobs",),
    "response-role": ("assistant",),
    "ssl-cert-reqs": ("0",),
}
_REFUSED = {
    "rope-scaling rope-theta hf-config-path disable-sliding-window": "use --hf-overrides.",
    "device-ids": "set CUDA_VISIBLE_DEVICES.",
    "kv-transfer-config": "describe prefill and decode workers in a cluster file.",
    """headless* data-parallel-*rank data-parallel-*-lb dpn dpr dph dpe dpm
    """: "for several machines, start despina under srun or mpirun.",
    "uds root-path middleware ssl-ciphers": "put a proxy in front of the server.",
    """grpc code-revision quantization-config masked-token-ids logits-processors *-plugin *-cls
    model-class-overrides pooler-config return-* enable-return-routed-experts watermark-config
    diffusion-config dc ec-*-config engram-config reasoning-config reasoning-effort-map
    aux-output-config model-share-config weight-transfer-config default-mm-loras lora-target-modules
    tool-server tool-strict-level exclude-tools-when-tool-choice-none tokens-only
    anthropic-disabled-thinking-effort""": "despina lacks that feature. Leave it out.",
}
_SWITCHES = """no-* enable-* disable-* use-* skip-* trust-* enforce-eager async-scheduling O?*
    calculate-kv-scales fully-sharded-loras allow-credentials"""


def is_harmless(flag: str) -> bool:
    return any(_matches(flag, patterns) for patterns in (_HARMLESS, *_ONLY))


def is_switch(flag: str) -> bool:
    return _matches(flag, _SWITCHES)


def why_refused(flag: str, values: Sequence[str]) -> str | None:
    for patterns, allowed in _ONLY.items():
        if _matches(flag, patterns) and " ".join(values) not in allowed:
            return f"it must be {' or '.join(allowed)}."
    if is_harmless(flag):
        return None
    return next((why for patterns, why in _REFUSED.items() if _matches(flag, patterns)), None)


def _matches(flag: str, patterns: str) -> bool:
    return any(fnmatchcase(flag.lstrip("-"), each) for each in patterns.split())
