#!/usr/bin/env bash
# Usage: test-compat.sh COMMIT TARGET_DIR. Holds today's code to a release from git's history.
set -euo pipefail
release=$1 target=$2 today=$PWD
old=$target/released/$release

if ! git cat-file -e "$release^{commit}" 2>/dev/null; then
    echo "skipped: this checkout's history does not hold $release"
    exit 0
fi
mkdir -p "$old/tree" "$old/user"
git archive "$release" | tar -x -C "$old/tree"

echo "The core tests of $release compile against today's core"
cp -Rp "$old/tree/core/tests" Cargo.lock "$old/user"
cat >"$old/user/Cargo.toml" <<END
[workspace]
[package]
name = "user-of-the-release"
edition = "2024"
[dependencies]
warmroute-core.path = "$today/core"
fastrand = "2"
proptest = { version = "1", default-features = false, features = ["std"] }
serde = "1"
serde_json = "1"
smallvec = "1"
xxhash-rust = "0.8"
END
cargo check --quiet --tests --manifest-path "$old/user/Cargo.toml" --target-dir "$target"

echo "The filter of $release works with today's agent, and today's filter takes over from it"
# A folder of its own, since both modules have one name. Its speed does not matter here.
CARGO_PROFILE_FILTER_LTO=off CARGO_PROFILE_FILTER_OPT_LEVEL=1 \
    cargo build --quiet --locked --manifest-path "$old/tree/Cargo.toml" --target-dir "$old/target" \
    --package warmroute-filter --profile filter --target wasm32-wasip1
RELEASED_FILTER=$old/target/wasm32-wasip1/filter/warmroute_filter.wasm \
    cargo test --locked --workspace --test gateway -- --ignored released::
