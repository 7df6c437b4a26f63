# The notes and the library, with nvcc. The Makefile decides what is installed. See docs/deploy.md.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04

# Inductor compiles against Python's headers.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ git make python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && install --directory --owner=ubuntu --group=ubuntu /home/ubuntu/cutegemm /home/ubuntu/.cache

USER ubuntu
WORKDIR /home/ubuntu/cutegemm
COPY --chown=ubuntu:ubuntu . .

# The environment lies outside the checkout, so that mounting another checkout does not hide it.
ENV MAKEFLAGS="VENV=/home/ubuntu/venv" PATH="/home/ubuntu/venv/bin:${PATH}"
RUN PIP_NO_CACHE_DIR=1 make quality

CMD ["make", "test"]
