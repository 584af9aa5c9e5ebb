# This image is for NVIDIA GPUs up to Blackwell, with driver 580 or later. The pinned torch is built for CUDA 13.0.
# Build it from the root of the checkout: docker build -f docker/cuda.Dockerfile -t IMAGE .
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04

# DeepSpeed and Triton need the compiler. SkyPilot's set-up needs the other packages, and sudo without a password.
# A pod may start in the home folder with any user id, and Ubuntu would close that folder to it.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        build-essential ca-certificates curl git openssh-server patch python3-dev python3-venv rsync sudo \
    && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_* \
    && useradd --create-home --shell /bin/bash orch \
    && echo 'orch ALL=(ALL) NOPASSWD:ALL' >/etc/sudoers.d/orch \
    && chmod 755 /home/orch \
    && install -d -o orch /opt/orch-env

USER orch
WORKDIR /home/orch
COPY --chown=orch pyproject.toml constraints.txt README.md source/
COPY --chown=orch docker/install.sh source/docker/
COPY --chown=orch orch source/orch
COPY --chown=orch orchestrator source/orchestrator
COPY --chown=orch recipes source/recipes
COPY --chown=orch trainers source/trainers
# Set-up adds nothing to an image's Python, so it gets every extra that a job can ask for.
RUN bash source/docker/install.sh "$PWD/source" /opt/orch-env train,trackers,fp8,fused,gguf,linear-attention,lm-eval \
    && rm -rf source
ENV PATH=/opt/orch-env/bin:$PATH
