# Either service on AMD Instinct, with the HIP extension prebuilt. From the repository's root:
#   docker build -f deploy/rocm.Dockerfile -t draftwire:0.1.0-rocm .
FROM rocm/dev-ubuntu-24.04:7.2 AS base
# Triton compiles a small launcher when it starts, so the compiler stays in the image.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*
ENV PATH=/opt/rocm/bin:$PATH

FROM base AS build
WORKDIR /source
COPY . .
# An install survives a failed extension. An image must not.
RUN python3 -m venv /opt/draftwire \
    && TORCH_INDEX=rocm scripts/install_torch.sh /opt/draftwire/bin/python \
    && /opt/draftwire/bin/pip install --no-cache-dir --constraint constraints.txt . \
    && ls /opt/draftwire/lib/python3*/site-packages/draftwire_accept/libaccept_hip.so

FROM base
COPY --from=build /opt/draftwire /opt/draftwire
RUN useradd --create-home --uid 10001 --groups video draftwire \
    && install -d -o draftwire /models
USER 10001
ENV DRAFTWIRE_LISTEN=0.0.0.0:50051 DRAFTWIRE_LOG_FORMAT=json HF_HUB_CACHE=/models
EXPOSE 50051
ENTRYPOINT ["/opt/draftwire/bin/draftwire"]
