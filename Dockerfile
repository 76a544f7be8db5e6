ARG RUST_VERSION=1.95
ARG ENVOY_VERSION=1.40.2

FROM envoyproxy/envoy:v${ENVOY_VERSION} AS envoy

FROM rust:${RUST_VERSION}-bookworm AS build
RUN rustup target add wasm32-wasip1
WORKDIR /src
COPY . .
RUN cargo build --locked --release --package warmroute \
    && scripts/dist.sh target/release/warmroute /dist/warmroute

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/*
COPY --from=envoy /usr/local/bin/envoy /usr/local/bin/
COPY --from=build /dist/warmroute/warmroute /usr/local/bin/
# For an init container to copy into another gateway's pod.
COPY --from=build /dist/warmroute/warmroute.wasm /usr/local/share/warmroute/
# A number, so that Kubernetes can tell that it is not root.
USER 65532:65532
# The user has no home, and tokenizers are cached under one.
ENV HOME=/tmp
EXPOSE 8080
ENTRYPOINT ["warmroute"]
CMD ["--help"]
