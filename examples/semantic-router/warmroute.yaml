# The semantic router's own file stays as it is; this one adds what it has no keys for.
warmroute:
  import: router.yaml
  gateway:
    # Its ext_proc server runs first, and x-selected-model then chooses the pool.
    semantic_router: 127.0.0.1:50051
