model: HuggingFaceTB/SmolLM2-135M-Instruct
hostname: localhost
port: 9000
max_retries: 2
gpus_per_node: 4
conditional_disagg_config:
  max_local_prefill_length: 64
device: cpu
dtype: Float32
load_format: safetensors
max_seq_len: "2048"
context_servers:
  num_instances: 2
  urls: [localhost:9001, localhost:9002]
  router:
    type: kv_cache_aware
  max_num_tokens: 1024
  free_gpu_memory_fraction: 0.5
  quantization: int8
  kv_cache_dtype: fp8
  kv_cache_tokens: 8192
  max_queue_size: 100
generation_servers:
  router_type: load_balancing
  tensor_parallel_size: 3
  max_batch_size: 16
  speculate: true
  watchdog_seconds: 30
  lora_modules: [french=adapters/French]
  kv_cache_config:
    free_gpu_memory_fraction: 0.25
    max_tokens: 4096
    enable_block_reuse: false
    dtype: fp8
