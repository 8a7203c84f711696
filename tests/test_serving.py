import io
import json
import runpy
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
import tensorflow as tf
import yaml
from google.protobuf import empty_pb2, text_format
from grpc_health.v1 import health_pb2, health_pb2_grpc
from PIL import Image
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow_serving.apis import (
    get_model_status_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
)
from tensorflow_serving.config import model_server_config_pb2

import keras_advdetect as kad
from keras_advdetect.data import pictures, records
from keras_advdetect.guard import OUTPUTS
from keras_advdetect.serving import Client, Server, exporting
from keras_advdetect.serving.decoding import decode
from tests import forms

ROOT = Path(__file__).parent.parent
Code = grpc.StatusCode


@pytest.fixture(scope="module")
def server(exported):
    with Server(exported, port=0) as running:
        yield running


@pytest.fixture(scope="module")
def images(guard, data):
    clean, labels = (part[:40] for part in data["test"])
    return np.concatenate([clean, kad.attacks.FGSM(0.2, quantize=True)(guard, clean, labels)])


def ask(server, values, key="images", **spec):
    tensor = values if hasattr(values, "tensor_shape") else tf.make_tensor_proto(values)
    request = predict_pb2.PredictRequest(model_spec={"name": "guard", **spec}, inputs={key: tensor})
    with grpc.insecure_channel(server.address) as channel:
        outputs = prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict(request, 30).outputs
    return {name: tf.make_ndarray(tensor) for name, tensor in outputs.items()}


def assert_agree(found, guard, images):
    expected = guard.inspect(images)
    assert set(found) == set(OUTPUTS)
    for name, values in found.items():
        assert values.dtype == expected[name].dtype
        np.testing.assert_allclose(values, expected[name], rtol=1e-3)


def encoded(picture, kind, **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def test_every_signature_agrees_with_the_guard(server, guard, images):
    stored = forms.pictures(images)
    files = [encoded(Image.fromarray(picture[..., 0]), "PNG") for picture in stored]
    examples = [records.write(pair[index % 2], None) for index, pair in enumerate(zip(images, stored, strict=True))]
    assert_agree(ask(server, images), guard, images)
    assert_agree(ask(server, files, "pictures", signature_name="pictures"), guard, images)
    assert_agree(ask(server, examples, "examples", signature_name="examples"), guard, images)
    details = ask(server, images, signature_name="details")
    np.testing.assert_allclose(details["score"], guard.inspect(images)["score"], atol=0.01)
    assert details["detector_scores"].shape == (80, len(guard.card.detectors))


def test_rows_are_judged_alone(server, guard, images):
    spoiled = images[:6].copy()
    spoiled[1], spoiled[3, 0, 0], spoiled[4] = np.nan, np.inf, 255 * spoiled[4]
    found = ask(server, spoiled)
    assert found["is_adversarial"][[1, 3, 4]].all()
    assert_agree({name: values[[0, 2, 5]] for name, values in found.items()}, guard, images[[0, 2, 5]])
    assert ask(server, images[:0])["class_id"].shape == (0,)


HUGE = encoded(Image.new("1", (9000, 9000)), "PNG")


@pytest.mark.parametrize(
    ("call", "code", "message"),
    [
        (lambda s, x: ask(s, x, name="other"), Code.NOT_FOUND, "guard"),
        (lambda s, x: ask(s, x, version={"value": 7}), Code.NOT_FOUND, "version 1"),
        (lambda s, x: ask(s, x, signature_name="other"), Code.FAILED_PRECONDITION, "serving_default"),
        (lambda s, x: ask(s, x, "other"), Code.INVALID_ARGUMENT, "'images'"),
        (lambda s, x: ask(s, x[0]), Code.INVALID_ARGUMENT, "shape"),
        (lambda s, x: ask(s, np.float64(x)), Code.INVALID_ARGUMENT, "float32"),
        (lambda s, x: ask(s, tf.make_tensor_proto(0.0, shape=(10**7, 28, 28, 1))), Code.INVALID_ARGUMENT, "bytes"),
        (lambda s, x: ask(s, [b"text"], "pictures", signature_name="pictures"), Code.INVALID_ARGUMENT, "not a PNG"),
        (lambda s, x: ask(s, [b""], "pictures", signature_name="pictures"), Code.INVALID_ARGUMENT, "not a PNG"),
        (lambda s, x: ask(s, [HUGE], "pictures", signature_name="pictures"), Code.INVALID_ARGUMENT, "64,000,000"),
        (lambda s, x: ask(s, [b"\xff"], "examples", signature_name="examples"), Code.INVALID_ARGUMENT, "parse"),
    ],
)
def test_bad_requests_get_tf_servings_codes(server, images, call, code, message):
    with pytest.raises(grpc.RpcError) as error:
        call(server, images[:2])
    assert error.value.code() == code and message in error.value.details()


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        *(("JPEG", "RGB", {"exif": orientation}) for orientation in range(1, 9)),
        ("JPEG", "L", {}),
        ("PNG", "RGBA", {}),
        ("PNG", "P", {}),
        ("BMP", "RGB", {}),
        ("GIF", "P", {}),
        ("WEBP", "RGB", {}),
        ("WEBP", "RGBA", {"lossless": True, "exact": True}),
    ],
)
def test_the_graph_reads_a_picture_as_fitting_does(kind, mode, options):
    if "exif" in options:
        exif = Image.Exif()
        exif[0x0112] = options["exif"]
        options = {"exif": exif}
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(20, 30, 4), dtype=np.uint8))
    file = encoded(picture.convert("RGB").convert(mode) if mode != "RGBA" else picture, kind, **options)
    assert np.abs(decode(tf.constant(file)).numpy().astype(int) - pictures.read(io.BytesIO(file))).max() <= 1


def test_the_client_splits_batches_and_reads_files(server, guard, data, folder):
    with Client(server.address) as client:
        assert_agree(client.predict(data["test"][0]), guard, data["test"][0])
        files = sorted(pictures.find(folder), key=lambda file: int(file.stem))[:70]
        assert_agree(client.predict(files), guard, data["fit"][0][:70])
        with pytest.raises(ValueError, match="shape"):
            client.predict(data["test"][0][0])


def test_a_full_queue_is_unavailable_and_the_client_retries(exported, guard, images):
    def codes(retries):
        def one(_):
            try:
                return client.predict(images[:64])["class_id"].size
            except grpc.RpcError as error:
                return error.code()

        with Client(small.address, retries=retries) as client, ThreadPoolExecutor(4) as pool:
            return set(pool.map(one, range(40 if not retries else 4)))

    with Server(exported, port=0, queue=1) as small:
        assert codes(0) == {64, Code.UNAVAILABLE}
        assert codes(4) == {64}


def test_the_command_serves_on_loopback_and_stops_on_sigterm(exported):
    command = [
        sys.executable,
        "-m",
        "keras_advdetect_launcher",
        "serve",
        exported,
        "--port",
        "0",
        "--model-name",
        "m",
        "--json",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            address = json.loads(process.stdout.readline())["address"]
            assert address.startswith("127.0.0.1:")
            with grpc.insecure_channel(address) as channel:
                health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 10)
                request = get_model_status_pb2.GetModelStatusRequest(model_spec={"name": "m"})
                (status,) = (
                    model_service_pb2_grpc.ModelServiceStub(channel).GetModelStatus(request, 10).model_version_status
                )
            assert (health.status, status.version, status.state) == (health.SERVING, 1, status.AVAILABLE)
        finally:
            process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 0


def test_a_version_is_whole_new_and_without_details_unless_asked(guard, tmp_path, monkeypatch):
    (tmp_path / "4").mkdir()
    path = Path(kad.export(guard, tmp_path))
    card = json.loads((path / "assets.extra/card.json").read_text())
    assert (path.name, card["fpr"], card["signatures"]) == ("5", 0.01, ["serving_default", "examples", "pictures"])
    assert "fitted_on" not in card
    assert sum(file.stat().st_size for file in path.rglob("*")) < 1.5 * 4 * guard.count_params()

    monkeypatch.setattr(exporting, "_check_operations", lambda path: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        kad.export(guard, tmp_path)
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["4", "5"]


def test_the_c_api_runs_the_export_and_survives_a_wrong_rank(exported, guard, images):
    saved = saved_model_pb2.SavedModel.FromString((exported / "1/saved_model.pb").read_bytes())
    signature = saved.meta_graphs[0].signature_def["serving_default"]
    names = signature.inputs["images"].name, signature.outputs["reconstruction_error"].name
    library = next(Path(tf.__file__).parent.glob("libtensorflow_cc.*"))
    command = [
        sys.executable,
        "-I",
        ROOT / "tests/c_api.py",
        library,
        exported / "1",
        *names,
        "[80,28,28]",
        "[80,28,28,1]",
    ]
    refused, errors = json.loads(
        subprocess.run(command, input=images.tobytes(), stdout=subprocess.PIPE, check=True).stdout
    )
    assert refused == tf.errors.INVALID_ARGUMENT
    np.testing.assert_allclose(errors, guard.inspect(images)["reconstruction_error"], rtol=1e-3)


def test_the_deployment_files_agree_with_each_other(server, folder, monkeypatch, capsys):
    files = {file.name: file.read_text() for file in (ROOT / "serving").iterdir() if file.is_file()}
    (model,) = text_format.Parse(
        files["models.config"], model_server_config_pb2.ModelServerConfig()
    ).model_config_list.config
    for name in ("batching.config", "monitoring.config"):  # the wheel lacks these two protos, so this checks the syntax
        text_format.Parse(files[name], empty_pb2.Empty(), allow_unknown_field=True)
        assert f"/config/{name}" in files["Dockerfile"]
    pod = next(yaml.safe_load_all(files["kubernetes.yaml"]))["spec"]["template"]
    assert f"/v1/models/{model.name}/" in pod["spec"]["containers"][0]["readinessProbe"]["httpGet"]["path"]
    assert pod["metadata"]["annotations"]["prometheus.io/path"] in files["monitoring.config"]
    assert f"COPY guard {model.base_path}" in files["Dockerfile"]
    assert f"max_batch_size {{ value: {kad.serving.client.MAX_ROWS} }}" in files["batching.config"]

    monkeypatch.setattr(sys, "argv", ["", server.address, str(next((folder / "n7").iterdir()))])
    runpy.run_path(str(ROOT / "serving/grpc_request.py"))
    assert "class_id [7]" in capsys.readouterr().out
