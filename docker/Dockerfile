# For Intel Arc. From the repository's root: docker build -f docker/Dockerfile -t xpu-llm .
FROM ubuntu:24.04

# Level Zero's headers and ocloc are for Triton, which also needs the C++ compiler at run time.
RUN export DEBIAN_FRONTEND=noninteractive \
    && apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates gpg-agent software-properties-common \
    && add-apt-repository --yes ppa:kobuk-team/intel-graphics \
    && apt-get install --yes --no-install-recommends \
        libze1 libze-dev libze-intel-gpu1 intel-ocloc intel-opencl-icd g++ make python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1
COPY scripts/install-torch /src/scripts/
ARG XPU_LLM_TORCH=cpu
RUN python3 -m venv /opt/venv && /src/scripts/install-torch python

COPY pyproject.toml CMakeLists.txt README.md /src/
COPY xpu_llm /src/xpu_llm
RUN pip install /src

# Models, compiled kernels and the self-check's verdicts.
ENV XDG_CACHE_HOME=/cache TRITON_CACHE_DIR=/cache/triton
VOLUME /cache
EXPOSE 8000
ENTRYPOINT ["xpu-llm"]
CMD ["doctor"]
