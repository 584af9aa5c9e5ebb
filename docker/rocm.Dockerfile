# This image is for AMD GPUs, and has the pinned torch's build for ROCm 7.2.
# Build it from the root of the checkout: docker build -f docker/rocm.Dockerfile -t IMAGE .
FROM rocm/dev-ubuntu-24.04:7.2.4

# DeepSpeed and Triton need the compiler. SkyPilot's set-up needs the other packages, and sudo without a password.
# A pod may start in the home folder with any user id, and Ubuntu would close that folder to it.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        build-essential ca-certificates curl git openssh-server patch python3-dev python3-venv rsync sudo \
    && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_* \
    && groupadd --force render && useradd --create-home --shell /bin/bash --groups video,render orch \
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
# Set-up adds nothing to an image's Python, so it gets the extras that a job can ask for, but for two. No AMD GPU is
# planned with `fp8`, and `fused` requires NVIDIA's build of Triton, which would overwrite torch's own.
RUN bash source/docker/install.sh "$PWD/source" /opt/orch-env train,trackers,gguf,linear-attention,lm-eval \
        --torch-backend rocm7.2 \
    && rm -rf source
ENV PATH=/opt/orch-env/bin:$PATH
