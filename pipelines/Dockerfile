# The image for the pipeline's steps on Vertex AI, and for Beam's workers on Dataflow. From the repository's root:
#   docker build --file pipelines/Dockerfile --tag IMAGE .

# Beam's entry point and its Python package must have the same version.
ARG BEAM_VERSION=2.79.0
FROM apache/beam_python3.11_sdk:${BEAM_VERSION} AS beam

# TFX's wheels need glibc 2.39, which Debian has from trixie on.
FROM python:3.11-slim-trixie
ARG BEAM_VERSION
COPY pyproject.toml setup.py README.md LICENSE keras_advdetect_launcher.py /source/
COPY keras_advdetect /source/keras_advdetect
# Plain `tensorflow` brings no CUDA libraries, and would leave the GPUs idle.
RUN pip install --no-cache-dir "/source[tfx]" "tensorflow[and-cuda]" "apache-beam[gcp]==${BEAM_VERSION}" \
    && rm -r /source

# Vertex AI and Dataflow both mount the GPU's driver here.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=/usr/local/nvidia/bin:$PATH

# Dataflow starts a worker through this. Vertex AI gives each step a command of its own.
COPY --from=beam /opt/apache/beam /opt/apache/beam
ENTRYPOINT ["/opt/apache/beam/boot"]
