# One site's node. Build from the repository's root: docker build -f node/Dockerfile -t peerward:local .
# PyPI's torch brings its own CUDA libraries, so the same image serves with and without a GPU.
FROM python:3.12-slim

# Triton, which torch uses on a GPU, compiles a small C module when it first runs.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

# PyPI's torch needs a recent driver. For another build, give its index, such as
# --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cu126
ARG TORCH_INDEX=
RUN if [ -n "$TORCH_INDEX" ]; then \
    pip install --no-cache-dir --index-url "$TORCH_INDEX" torch torchvision; fi

COPY pyproject.toml README.md LICENSE /src/
COPY peerward /src/peerward
RUN pip install --no-cache-dir /src && rm -rf /src

# A new volume takes this folder's mode, so whichever user runs the node can write to it.
RUN useradd --uid 10001 --no-create-home peerward && install -d -m 1777 /site/state
# torch asks for a user name, which a uid from the host does not have in here.
ENV HOME=/site/state USER=peerward PYTHONUNBUFFERED=1
USER 10001
WORKDIR /site

EXPOSE 7400 9400
HEALTHCHECK --interval=30s --timeout=15s --start-period=5m CMD ["peerward", "health", "node.yaml"]
CMD ["peerward", "node", "node.yaml", "--resume"]
