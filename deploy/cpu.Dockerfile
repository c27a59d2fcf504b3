# Either service on a CPU. From the repository's root:
#   docker build -f deploy/cpu.Dockerfile -t draftwire:0.1.0-cpu .
FROM python:3.11-bookworm AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/draftwire \
    && scripts/install_torch.sh /opt/draftwire/bin/python \
    && /opt/draftwire/bin/pip install --no-cache-dir --constraint constraints.txt .

FROM python:3.11-slim-bookworm
COPY --from=build /opt/draftwire /opt/draftwire
RUN useradd --create-home --uid 10001 draftwire \
    && install -d -o draftwire /models
USER 10001
ENV DRAFTWIRE_LISTEN=0.0.0.0:50051 DRAFTWIRE_LOG_FORMAT=json HF_HUB_CACHE=/models
EXPOSE 50051
ENTRYPOINT ["/opt/draftwire/bin/draftwire"]
