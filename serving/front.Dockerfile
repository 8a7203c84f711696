# `keras-advdetect serve`, alone or in front of TF Serving. From the repository's root, with the export in
# serving/guard/<version>:
#   docker build -t guard-front -f serving/front.Dockerfile .
FROM python:3.12-slim
COPY pyproject.toml setup.py README.md LICENSE keras_advdetect_launcher.py /source/
COPY keras_advdetect /source/keras_advdetect
RUN pip install --no-cache-dir /source
COPY serving/guard /models/guard
USER 65534:65534
ENV HOME=/tmp
EXPOSE 8500 8501
ENTRYPOINT ["keras-advdetect", "serve", "/models/guard", "--host=0.0.0.0", "--port=8500", "--rest-port=8501"]
