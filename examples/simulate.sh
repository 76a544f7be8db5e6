#!/usr/bin/env bash
# Runs an example's config on two simulated replicas, for machines without a GPU.
# usage: examples/simulate.sh ENGINE MODEL CONFIG [flags of warmroute up]
set -euo pipefail

if (($# < 3)); then
    echo "usage: $0 ENGINE MODEL CONFIG [flags of warmroute up]" >&2
    exit 2
fi
root=$(dirname "$0")/..
bin=${CARGO_TARGET_DIR:-$root/target}/debug
export ENVOY_BIN=${ENVOY_BIN:-$(command -v envoy || echo "$root/.tools/envoy/newest")}

exec 3< <(exec "$bin/simulated-replica" --engine "$1" --model "$2" --listen 127.0.0.1:0 --listen 127.0.0.1:0)
started=("$!")
trap 'kill "${started[@]}" 2>/dev/null || true; wait' EXIT

count=0
while read -r -u 3 name url && [[ $name != ready ]]; do
    case $name in
    replica:) export "REPLICA_$((++count))=$url" ;;
    metrics:) export "METRICS_$count=$url" ;;
    esac
done
if ((count == 0)); then
    echo "The simulated replicas did not start. Run 'make debug' first." >&2
    exit 1
fi

"$bin/warmroute" up --config "$3" "${@:4}" &
started+=("$!")
wait "$!"
