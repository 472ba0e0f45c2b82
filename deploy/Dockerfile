# From the repository's root:
#
#   docker build -f deploy/Dockerfile -t shardkeep .
#   docker build -f deploy/Dockerfile -t shardkeep-cuda --build-arg DEVICE=cuda .

# Debian 12, or an image made from it.
ARG BASE=debian:12-slim
ARG DEVICE=cpu
# Only its /usr/local/cuda is used, and only to compile.
ARG TOOLKIT=nvidia/cuda:13.0.1-devel-ubuntu22.04

FROM ${TOOLKIT} AS toolkit

FROM ${BASE} AS compiler-cpu
ENV CMAKE_ARGS=-DSHARDKEEP_CUDA=OFF

FROM ${BASE} AS compiler-cuda
COPY --from=toolkit /usr/local/cuda/ /usr/local/cuda/
ENV PATH=/usr/local/cuda/bin:$PATH CMAKE_ARGS=-DSHARDKEEP_CUDA=ON

FROM compiler-${DEVICE} AS wheel
COPY . /source
RUN /source/dev wheel /wheels

FROM ${BASE} AS python
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3 python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/shardkeep \
    && useradd --uid 10001 --create-home shardkeep \
    && install -d -o shardkeep -m 700 /var/lib/shardkeep
ENV PATH=/opt/shardkeep/bin:$PATH
# Arguments for pip. PyTorch's default build brings CUDA and NCCL; its CPU index saves gigabytes.
ARG TORCH=torch
RUN pip install --no-cache-dir ${TORCH} && pip install --no-cache-dir numpy tqdm

FROM python AS runtime-cpu

FROM python AS runtime-cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM runtime-${DEVICE}
RUN --mount=type=bind,from=wheel,source=/wheels,target=/wheels \
    pip install --no-cache-dir /wheels/*.whl
COPY examples/gpt*.py /opt/shardkeep/examples/
USER 10001
WORKDIR /home/shardkeep
CMD ["shardkeep", "run", "-n", "2", "/opt/shardkeep/examples/gpt.py"]
