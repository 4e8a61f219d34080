# The images of the Compose stack. The context is the repository.

ARG BASE_IMAGE=debian:bookworm-slim
ARG GO_IMAGE=golang:1.26-bookworm
# It has micromamba, or else vault and minio on its PATH.
ARG TOOLS_IMAGE=mambaorg/micromamba:2
# An image with what `make install` leaves in /usr/local/lib/coppice. The default compiles it.
ARG PROGRAMS_IMAGE=compiled

FROM ${GO_IMAGE} AS compiled
WORKDIR /src
COPY . .
# DESTDIR keeps make from installing what only running needs.
RUN --mount=type=cache,target=/go/pkg/mod --mount=type=cache,target=/root/.cache/go-build \
    make install DESTDIR=/

FROM ${PROGRAMS_IMAGE} AS programs

FROM ${TOOLS_IMAGE} AS tools
USER root
COPY scripts/install-conda /src/scripts/
RUN /src/scripts/install-conda vault=2.0.1 minio-server=2025.01.20.14.49.07:minio && \
    mkdir /out && cp -L /src/.tools/vault /src/.tools/minio /out

FROM ${BASE_IMAGE} AS base
COPY scripts/install-packages /usr/local/sbin/
RUN bash /usr/local/sbin/install-packages image && rm -rf /var/lib/apt/lists/*
# A new volume takes its owner from the image.
RUN install -d -o 2000000000 -m 700 /var/lib/redis-data && \
    install -d -o 2000000010 -m 700 /var/lib/vault /var/lib/vault-keys && \
    install -d -o 2000000011 -m 700 /var/lib/s3

FROM base AS redis
COPY --chmod=755 deploy/compose/entrypoints/redis /usr/local/bin/entrypoint
ENTRYPOINT ["entrypoint"]

FROM base AS s3
COPY --from=tools /out/minio /usr/local/bin/
COPY --chmod=755 deploy/compose/entrypoints/s3 /usr/local/bin/entrypoint
ENTRYPOINT ["entrypoint"]

FROM base AS vault
COPY --from=tools /out/vault /usr/local/bin/
COPY --chmod=755 deploy/compose/entrypoints/vault /usr/local/bin/entrypoint
ENTRYPOINT ["entrypoint"]

FROM base AS coppice
COPY --from=programs /usr/local/lib/coppice /usr/local/lib/coppice
RUN ln -s ../lib/coppice/coppice /usr/local/bin/coppice
COPY --chmod=755 deploy/compose/entrypoints/coppice /usr/local/bin/entrypoint
ENTRYPOINT ["entrypoint"]
