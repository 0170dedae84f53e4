# From the repository's root:
#   docker build -f docker/Dockerfile -t rlserve:cuda .
#   docker build -f docker/Dockerfile -t rlserve:cpu --build-arg TORCH_INDEX_URL=URL_OF_TORCH_CPU_WHEELS .
# Torch's default wheels bring their own CUDA libraries, so both start from plain Python.
# Run it with --shm-size 16g, and with volumes on /state and /home/rlserve/.cache: see docs/guides/deploy.md.
FROM python:3.11-slim-bookworm

# torch.compile needs a compiler when it runs, and KubeRay's probes call wget.
# The OpenCV that OCR uses links against libGL and GLib.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ wget libgl1 libglib2.0-0 \
    && rm -rf /var/lib/apt/lists/*

# torchvision only imports beside the torch build that it was made for, so both come from one index.
ARG TORCH_VERSION=2.13.0
ARG TORCH_INDEX_URL=""
RUN pip install --no-cache-dir ${TORCH_INDEX_URL:+"--index-url=$TORCH_INDEX_URL"} "torch==$TORCH_VERSION" torchvision

# The libraries have the versions that the tests run against. torch's is the one installed above.
COPY pyproject.toml README.md constraints.txt /src/
COPY rlserve /src/rlserve
RUN sed --in-place "s/^torch==.*/torch==$TORCH_VERSION/" /src/constraints.txt \
    && pip install --no-cache-dir --constraint /src/constraints.txt "/src[bitsandbytes,edit,ocr,parquet,torchao,video]" \
    && rm -rf /src \
    && useradd --create-home --uid 1000 rlserve \
    && install -d -o rlserve -g rlserve /state /home/rlserve/.cache

USER 1000
WORKDIR /home/rlserve
ENV RAY_USAGE_STATS_ENABLED=0
EXPOSE 8000

# The start period covers a model's first download.
HEALTHCHECK --interval=15s --timeout=10s --start-period=30m \
    CMD ["wget", "--quiet", "--no-proxy", "--output-document=-", "http://127.0.0.1:8000/health"]

# It listens beyond the container's loopback, so it starts only with RLSERVE_API_KEY set.
ENTRYPOINT ["rlserve", "serve", "--host", "0.0.0.0", "--state-dir", "/state"]
