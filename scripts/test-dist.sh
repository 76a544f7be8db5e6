#!/usr/bin/env bash
# Usage: test-dist.sh TARBALL. Uses the package as someone without the checkout would.
set -euo pipefail

readonly MAX_MODULE_BYTES=$((600 * 1024))
tarball=$(realpath "$1")
scratch=$(mktemp -d)
pids=()
cleanup() {
    for pid in "${pids[@]}"; do kill "$pid" 2>/dev/null || true; done
    wait
    rm -rf "$scratch"
}
trap cleanup EXIT

fail() {
    echo "$1" >&2
    exit 1
}

# Runs warmroute until it is ready, and sets $url to its traffic listener.
serve() {
    local output=$scratch/output.${#pids[@]}
    "$scratch/package/warmroute" "$@" >"$output" &
    pids+=($!)
    for _ in $(seq 1800); do
        if grep -qx ready "$output"; then
            url=$(sed -n 's/^listen: //p' "$output")
            cat "$output"
            return
        fi
        kill -0 "${pids[-1]}" 2>/dev/null || fail "warmroute $1 ended early"
        sleep 0.1
    done
    fail "warmroute $1 never became ready"
}

mkdir "$scratch/package" "$scratch/elsewhere"
tar -xzf "$tarball" -C "$scratch/package" --strip-components 1
(cd "$scratch/package" && sha256sum --check --quiet SHA256SUMS)
module_bytes=$(wc -c <"$scratch/package/warmroute.wasm")
((module_bytes < MAX_MODULE_BYTES)) || fail "the module has grown to $module_bytes bytes"

cd "$scratch/elsewhere"
serve demo --stay --listen 127.0.0.1:0
# The demo's gateway stands in for a replica.
serve up --backend "$url" --filter "$scratch/package/warmroute.wasm" --listen 127.0.0.1:0 --admin 127.0.0.1:0
reply=$(curl --silent --show-error --fail --include --noproxy '*' "$url/v1/chat/completions" \
    --header 'content-type: application/json' \
    --data '{"model":"simulated","max_tokens":2,"messages":[{"role":"user","content":"Hello"}]}')
grep -q '"choices"' <<<"$reply" || fail "no completion in: $reply"
echo "The package works. Its module is $module_bytes bytes."
