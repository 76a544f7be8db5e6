# For trtllm-serve. The first gives load; the second lets it be read without draining it.
enable_iter_perf_stats: true
return_perf_metrics: true
kv_cache_config:
  enable_block_reuse: true
