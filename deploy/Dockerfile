# From the repository's root, for CPUs and for CUDA:
#
#   docker build -f deploy/Dockerfile -t shardkeep .
#   docker build -f deploy/Dockerfile -t shardkeep-cuda \
#       --build-arg TOOLKIT=nvidia/cuda:13.0.1-devel-ubuntu22.04 .

# Debian 12, or an image made from it.
ARG BASE=debian:12-slim
# If this image has a toolkit in /usr/local/cuda, the kernels are compiled with it.
ARG TOOLKIT=${BASE}

FROM ${TOOLKIT} AS toolkit
RUN mkdir -p /usr/local/cuda

FROM ${BASE} AS wheel
COPY --from=toolkit /usr/local/cuda/ /usr/local/cuda/
COPY . /source
RUN if [ -x /usr/local/cuda/bin/nvcc ]; then \
      export PATH=/usr/local/cuda/bin:$PATH CMAKE_ARGS=-DSHARDKEEP_CUDA=ON; \
    fi \
    && /source/dev wheel /wheels

FROM ${BASE}
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3 python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/shardkeep \
    && useradd --uid 10001 --create-home shardkeep \
    && install -d -o shardkeep -m 700 /var/lib/shardkeep
ENV PATH=/opt/shardkeep/bin:$PATH NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Arguments for pip. PyTorch's default build brings CUDA and NCCL; its CPU index saves gigabytes.
ARG TORCH=torch
RUN pip install --no-cache-dir ${TORCH} && pip install --no-cache-dir numpy s3fs tqdm
COPY --from=wheel /wheels /tmp/wheels
RUN pip install --no-cache-dir /tmp/wheels/*.whl && rm -r /tmp/wheels
COPY examples/gpt*.py /opt/shardkeep/examples/
USER 10001
WORKDIR /home/shardkeep
CMD ["shardkeep", "run", "-n", "2", "/opt/shardkeep/examples/gpt.py"]
