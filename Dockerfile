# The image of a balancer's agent: service-exporter with Debian's HAProxy and keepalived, and nginx for UDP.
FROM debian:bookworm-slim AS build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python3-venv \
    && python3 -m venv /opt/service-exporter
COPY pyproject.toml README.md /src/
COPY exporter /src/exporter
RUN /opt/service-exporter/bin/pip install --no-cache-dir /src

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates haproxy keepalived python3 \
        nginx libnginx-mod-stream \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/service-exporter /opt/service-exporter
ENV PATH=/opt/service-exporter/bin:$PATH PYTHONDONTWRITEBYTECODE=1
ENTRYPOINT ["service-exporter"]
CMD ["agent", "--help"]
