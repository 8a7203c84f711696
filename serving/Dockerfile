# TF Serving with the export. From this folder, with the export in ./guard/<version>:
#   docker build -t guard . && docker run --rm -p 127.0.0.1:8500:8500 -p 127.0.0.1:8501:8501 guard
# Take a server no older than the TensorFlow in the export's assets.extra/card.json.
#
# Batching is off: TF Serving gives all requests of a batch the same status, so one caller's wrong shape would fail
# the others. kubernetes.yaml turns it on behind `serve --upstream`, which passes on only well-formed tensors.
ARG VERSION=latest
FROM tensorflow/serving:${VERSION}
COPY *.config /config/
COPY guard /models/guard
USER 65534:65534
EXPOSE 8500 8501
ENTRYPOINT ["tensorflow_model_server", "--model_config_file=/config/models.config", "--grpc_max_threads=128"]
CMD ["--port=8500", "--rest_api_port=8501", "--monitoring_config_file=/config/monitoring.config"]
