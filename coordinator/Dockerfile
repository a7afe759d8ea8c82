# One image for the coordinator and for CPU clients. Build it from the repository's root.
# Bookworm has the glibc that MLX's Linux wheels need (2.35 or newer).
FROM python:3.13-slim-bookworm

RUN apt-get update \
    && apt-get install -y --no-install-recommends libopenblas0-pthread \
    && rm -rf /var/lib/apt/lists/*

COPY . /opt/fedmlx
RUN pip install --no-cache-dir --constraint /opt/fedmlx/constraints.txt /opt/fedmlx
