import asyncio
import base64
import contextlib
import http.client
import io
import json
import re
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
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
from prometheus_client.parser import text_string_to_metric_families
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow_serving.apis import get_model_status_pb2, model_service_pb2_grpc, predict_pb2
from tensorflow_serving.config import model_server_config_pb2

import keras_advdetect as kad
from keras_advdetect import cli
from keras_advdetect.cli.arguments import parser
from keras_advdetect.data import formats, records
from keras_advdetect.guard import OUTPUTS
from keras_advdetect.serving import Client, Server, admission, backends, exporting, rest_api, service
from keras_advdetect.serving import server as server_module
from keras_advdetect.serving.errors import ServingError
from keras_advdetect.serving.exports import Export
from keras_advdetect.serving.signatures import MAX_ROWS
from tests import forms
from tests.redis_server import Redis

ROOT = Path(__file__).parent.parent
Code = grpc.StatusCode
PREDICT = "/tensorflow.serving.PredictionService/Predict"


@pytest.fixture(scope="module")
def server(exported):
    with Server(exported, port=0, rest_port=0) as running:
        yield running


@pytest.fixture
def front(server, exported, monkeypatch):
    """Starts a server with `server` upstream, which takes no time since it loads no model."""
    monkeypatch.setattr(server_module, "HEALTH_SECONDS", 0.05)
    with contextlib.ExitStack() as stack:

        def start(model_dir=exported, upstream=server.address, **options):
            return stack.enter_context(Server(model_dir, port=0, rest_port=0, upstream=upstream, **options))

        yield start


@pytest.fixture
def gate(monkeypatch):
    """Until it is set, a front's requests wait as they would for a busy upstream."""
    opened, predict = threading.Event(), backends.Upstream.predict

    async def waiting(self, model, key, rows):
        while key == "images" and not opened.is_set():
            await asyncio.sleep(0.01)
        return await predict(self, model, key, rows)

    monkeypatch.setattr(backends.Upstream, "predict", waiting)
    yield opened
    opened.set()


@pytest.fixture(scope="module")
def images(guard, data):
    clean, labels = (part[:40] for part in data["test"])
    return np.concatenate([clean, kad.attacks.FGSM(0.2, quantize=True)(guard, clean, labels)])


def request_for(values, key="images", **spec):
    tensor = values if hasattr(values, "tensor_shape") else tf.make_tensor_proto(values)
    return predict_pb2.PredictRequest(model_spec={"name": "guard", **spec}, inputs={key: tensor}).SerializeToString()


def ask(server, *args, **spec):
    with grpc.insecure_channel(server.address) as channel:
        response = predict_pb2.PredictResponse.FromString(channel.unary_unary(PREDICT)(request_for(*args, **spec), 30))
    return {name: tf.make_ndarray(tensor) for name, tensor in response.outputs.items()}


def code_of(server, images):
    try:
        ask(server, images)
    except grpc.RpcError as error:
        return error.code()
    return Code.OK


def fetch(server, path, body=None):
    with contextlib.closing(http.client.HTTPConnection(server.rest_address, timeout=30)) as connection:
        connection.request("GET" if body is None else "POST", path, body)
        response = connection.getresponse()
        return response.status, response.read().decode()


def rest(server, path="guard:predict", body=None, **fields):
    status, text = fetch(server, f"/v1/models/{path}", json.dumps(fields) if fields else body)
    return status, json.loads(text)


def b64(file):
    return {"b64": base64.b64encode(file).decode()}


def metrics(server):
    """Each sample by its name without the prefix, and then the value of its label."""
    families = text_string_to_metric_families(fetch(server, "/metrics")[1])
    samples = [sample for family in families for sample in family.samples]
    return {" ".join([each.name.removeprefix("advdetect_"), *each.labels.values()]): each.value for each in samples}


def is_healthy(server):
    with grpc.insecure_channel(server.address) as channel:
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 30)
    return answer.status == answer.SERVING


def wait_until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("It never happened.")


def assert_agree(found, guard, images):
    expected = guard.inspect(images)
    assert set(found) == set(OUTPUTS)
    for name, values in found.items():
        assert values.dtype == expected[name].dtype
        np.testing.assert_allclose(values, expected[name], rtol=1e-3)


def as_png(image):
    Image.fromarray(forms.pictures(image[None])[0, ..., 0]).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize("upstream", [False, True])
def test_every_signature_agrees_with_the_guard(server, front, guard, images, upstream):
    server, stored, files = front(None) if upstream else server, forms.pictures(images), [*map(as_png, images)]
    examples = [records.write(pair[index % 2], None) for index, pair in enumerate(zip(images, stored, strict=True))]
    assert_agree(ask(server, images), guard, images)
    assert_agree(ask(server, files, "pictures", signature_name="pictures"), guard, images)
    assert_agree(ask(server, examples, "examples", signature_name="examples"), guard, images)
    details = ask(server, images, signature_name="details")
    np.testing.assert_allclose(details["score"], guard.inspect(images)["score"], atol=0.01)
    assert details["detector_scores"].shape == (80, len(guard.card.detectors))
    with Client(server.address) as client:
        assert client.input_spec == guard.card.pixels


def test_rows_are_judged_alone(server, guard, images):
    spoiled = images[:6].copy()
    spoiled[1], spoiled[3, 0, 0], spoiled[4] = np.nan, np.inf, 255 * spoiled[4]
    found = ask(server, spoiled)
    assert found["is_adversarial"][[1, 3, 4]].all()
    assert_agree({name: values[[0, 2, 5]] for name, values in found.items()}, guard, images[[0, 2, 5]])
    assert ask(server, images[:0])["class_id"].shape == (0,)


def test_a_bad_file_is_flagged_and_the_rest_are_answered(server, guard, images):
    Image.new("1", (9000, 9000)).save(huge := io.BytesIO(), "PNG")
    good = as_png(images[0])
    for name, rows in (
        ("pictures", [b"text", b"", huge.getvalue(), good[:60], good]),
        ("examples", [b"\xff", b"", records.write(images[0, :5], None), records.write(images[0], None)]),
    ):
        found = ask(server, rows, name, signature_name=name)
        assert found["is_adversarial"][:-1].all() and set(found["class_id"][:-1]) == {-1}
        assert_agree({name: values[-1:] for name, values in found.items()}, guard, images[:1])
        assert ask(server, rows[:1], name, signature_name=name)["is_adversarial"].tolist() == [True]


def cut_short(images):
    tensor = tf.make_tensor_proto(images)
    tensor.tensor_content = tensor.tensor_content[:-4]
    return tensor


@pytest.mark.parametrize(
    ("call", "code", "message"),
    [
        (lambda s, x: ask(s, x, name="other"), Code.NOT_FOUND, "guard"),
        (lambda s, x: ask(s, x, version={"value": 7}), Code.NOT_FOUND, "version 1"),
        (lambda s, x: ask(s, x, signature_name="other"), Code.FAILED_PRECONDITION, "serving_default"),
        (lambda s, x: ask(s, x, signature_name="é" * 20_000), Code.FAILED_PRECONDITION, "No signature"),
        (lambda s, x: ask(s, x, "other"), Code.INVALID_ARGUMENT, "'images'"),
        (lambda s, x: ask(s, x[0]), Code.INVALID_ARGUMENT, "shape"),
        (lambda s, x: ask(s, np.float64(x)), Code.INVALID_ARGUMENT, "float32"),
        (lambda s, x: ask(s, tf.make_tensor_proto(0.0, shape=(10**7, 28, 28, 1))), Code.INVALID_ARGUMENT, "bytes"),
        (lambda s, x: ask(s, cut_short(x)), Code.INVALID_ARGUMENT, "do not fit"),
        (lambda s, x: ask(s, [b""] * 70_000, "pictures", signature_name="pictures"), Code.INVALID_ARGUMENT, "65,536"),
    ],
)
def test_bad_requests_get_tf_servings_codes(server, images, call, code, message):
    with pytest.raises(grpc.RpcError) as error:
        call(server, images[:2])
    assert error.value.code() == code and message in error.value.details()


def test_the_client_splits_batches_and_reads_files(server, guard, data, folder):
    with Client(server.address) as client:
        assert_agree(client.predict(data["test"][0][:200]), guard, data["test"][0][:200])
        files = sorted(formats.find(folder), key=lambda file: int(file.stem))[:70]
        assert_agree(client.predict(files), guard, data["fit"][0][:70])
        with pytest.raises(ValueError, match="shape"):
            client.predict(data["test"][0][0])


def test_rest_takes_rows_columns_and_files(server, guard, images):
    def columns(rows):
        return {name: [row[name] for row in rows] for name in rows[0]}

    images, files = images[38:42], [b64(as_png(image)) for image in images[38:42]]
    answers = [
        columns(rest(server, instances=images.tolist())[1]["predictions"]),
        columns(rest(server, instances=[{"images": image.tolist()} for image in images])[1]["predictions"]),
        columns(rest(server, signature_name="pictures", instances=files)[1]["predictions"]),
        rest(server, inputs=images.tolist())[1]["outputs"],
        rest(server, "guard/versions/1:predict", signature_name="pictures", inputs={"pictures": files})[1]["outputs"],
    ]
    expected = guard.inspect(images)
    for answer in answers:
        assert set(answer) == set(OUTPUTS) and isinstance(answer["is_adversarial"][0], bool)
        for name, values in answer.items():
            np.testing.assert_allclose(values, expected[name], rtol=1e-3)
    assert rest(server, instances=[(images[0] * np.nan).tolist()])[1]["predictions"][0]["is_adversarial"]
    assert rest(server, instances=[]) == (200, {"predictions": []})
    assert json.loads(rest(server, signature_name="input_spec", inputs=[""])[1]["outputs"][0])["shape"] == [28, 28, 1]


def test_rest_gives_status_and_metadata(server):
    status = {"version": "1", "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    assert rest(server, "guard") == rest(server, "guard/versions/1") == (200, {"model_version_status": [status]})
    signatures = rest(server, "guard/metadata")[1]["metadata"]["signature_def"]["signature_def"]
    images = signatures["serving_default"]["inputs"]["images"]
    assert [dimension["size"] for dimension in images["tensor_shape"]["dim"]] == ["-1", "28", "28", "1"]


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("other", None, 404, "'guard'"),
        ("guard/versions/7/metadata", None, 404, "version 1"),
        ("guard/labels/stable", None, 404, "version 1"),
        ("guard:classify", "{}", 404, ":predict"),
        ("guard:predict", None, 405, "POST"),
        ("guard:predict", b"\xff{", 400, "not JSON"),
        pytest.param("guard:predict", "[" * 100_000, 400, "not JSON", id="deep"),
        pytest.param("guard:predict", "[" * 3_000_000, 413, "lists", id="many-lists"),
        pytest.param("guard:predict", bytes(33 << 20), 413, "bytes", id="large"),
        ("guard:predict", '{"instances": [], "inputs": []}', 400, "either"),
        ("guard:predict", '{"instances": 3}', 400, "a list"),
        ("guard:predict", '{"instances": [[1, 2], [3]]}', 400, "nested lists"),
        ("guard:predict", '{"instances": [[1, 2]]}', 400, "shape (1, 2)"),
        ("guard:predict", '{"inputs": {"other": []}}', 400, "'images'"),
        ("guard:predict", '{"instances": [{"b64": "AA=="}]}', 400, '"pictures"'),
        ("guard:predict", '{"instances": [], "signature_name": "other"}', 400, "serving_default"),
        ("guard:predict", '{"instances": [], "signature_name": "\\ud800"}', 400, "must be a name"),
        ("guard:predict", '{"instances": [{"b64": "A"}], "signature_name": "pictures"}', 400, "Base64"),
    ],
)
def test_bad_rest_requests_get_a_status_and_a_reason(server, path, body, status, message):
    found, answer = rest(server, path, body)
    assert found == status and message in answer["error"]


def test_replicas_share_a_history_over_both_protocols_and_count_causes(front, server, guard, images, tmp_path):
    image = images[np.argmin(guard.inspect(images)["score"])]
    spoiled = image.copy()
    spoiled[0, 0] = 1.2  # out of range, so the guard flags it
    with Redis(tmp_path) as store:
        first, second = (front(history=store.url) for _ in range(2))
        assert ask(first, spoiled[None])["is_adversarial"].all()
        assert not ask(server, image[None])["is_adversarial"].any()
        answer = rest(second, signature_name="pictures", instances=[b64(as_png(image)), b64(b"text")])[1]
        assert [row["is_adversarial"] for row in answer["predictions"]] == [True, True]
        found = metrics(second)
        assert [found[f"flagged_images_total {cause}"] for cause in ("detector", "retry", "unreadable")] == [0, 1, 1]
        assert (found["images_total"], found["request_seconds_count"]) == (2, 1)
        used = set(re.findall(r"advdetect_(\w+)", (ROOT / "serving/alerts.yaml").read_text()))
        assert used <= {name.split()[0] for name in found}
        subprocess.run(["promtool", "check", "metrics"], input=fetch(second, "/metrics")[1], text=True, check=True)

        with store.stopped():
            assert code_of(first, image[None]) == Code.UNAVAILABLE
            assert rest(second, instances=[image.tolist()]) == (503, {"error": "The history's store is unavailable."})
            wait_until(lambda: not is_healthy(first))
            assert (metrics(first)["up history"], metrics(first)["up model"]) == (0, 1)
        wait_until(lambda: is_healthy(first))


def test_the_drift_alarm_rises_on_blurred_traffic_only(front, data):
    def alarms(images):
        ask(watched, images)
        return {name.split()[1] for name, value in metrics(watched).items() if "drift_alarm" in name and value}

    watched, clean = front(), data["test"][0][:1000]
    assert alarms(clean) == set()
    assert alarms(tf.nn.avg_pool2d(clean, 4, 1, "SAME").numpy()) >= {"score", "reconstruction_error"}


def test_a_front_follows_its_upstream_through_a_restart_a_new_version_and_overload(front, tmp_path, monkeypatch):
    shutil.unpack_archive(ROOT / "tests/saved/format-1-export.tar.xz", tmp_path)
    image = np.zeros((1, *Export.find(tmp_path).card.pixels.shape), np.float32)
    with pytest.raises(ValueError, match="calibrate"):
        Server(tmp_path, history="memory")
    with Server(tmp_path, port=0) as upstream:
        ahead = front(tmp_path, upstream.address)
        assert ask(ahead, [as_png(image[0])], "pictures", signature_name="pictures")["class_id"] >= 0
        assert code_of(front(None, upstream.address), image) == Code.FAILED_PRECONDITION
    assert code_of(ahead, image) == Code.UNAVAILABLE
    wait_until(lambda: not is_healthy(ahead))

    (tmp_path / "1").rename(tmp_path / "00000002")
    (tmp_path / "3").mkdir()
    with Server(tmp_path, port=int(upstream.address.rpartition(":")[2])):
        wait_until(lambda: is_healthy(ahead))
        assert rest(ahead, "guard")[1]["model_version_status"][0]["version"] == "2"
        assert code_of(ahead, image) == Code.OK

        async def overloaded(*_):
            raise ServingError(Code.RESOURCE_EXHAUSTED, "No thread is left.")

        monkeypatch.setattr(backends.Embedded, "predict", overloaded)
        assert code_of(ahead, image) == Code.UNAVAILABLE


@pytest.mark.parametrize("limit", ["requests", "bytes"])
def test_a_full_queue_is_unavailable_and_the_client_retries(front, gate, images, monkeypatch, limit):
    if limit == "bytes":
        monkeypatch.setattr(admission, "MAX_QUEUE_BYTES", images.nbytes + 1000)
    small = front(queue=1 if limit == "requests" else 64)
    with ThreadPoolExecutor() as pool, Client(small.address) as client:
        assert client.input_spec  # which the client asks for once
        first = pool.submit(ask, small, images)
        wait_until(lambda: metrics(small)["queue_requests"] == 1)
        assert code_of(small, images[:1]) == Code.UNAVAILABLE
        assert rest(small, instances=images[:1].tolist()) == (503, {"error": "The queue is full."})
        assert is_healthy(small)
        retried = pool.submit(client.predict, images[:1])
        wait_until(lambda: metrics(small)["requests_total UNAVAILABLE"] > 2)
        gate.set()
        assert (len(first.result()["class_id"]), len(retried.result()["class_id"])) == (80, 1)
    assert metrics(small)["queue_bytes"] == 0


@pytest.mark.parametrize("protocol", ["grpc", "rest"])
def test_a_large_request_takes_turns_and_stops_when_its_caller_goes(front, images, monkeypatch, protocol):
    decoded, busy = [], front()
    monkeypatch.setattr(service, "DECODING_SECONDS", 0)
    monkeypatch.setitem(service.DECODERS, "pictures", lambda file, spec: decoded.append(file) or images[0])
    if protocol == "grpc":
        caller = grpc.insecure_channel(busy.address)
        request = request_for([b"file"] * 30_000, "pictures", signature_name="pictures")
        _call = caller.unary_unary(PREDICT).future(request)
    else:
        caller = http.client.HTTPConnection(busy.rest_address)
        body = json.dumps({"signature_name": "pictures", "instances": ["file"] * 30_000})
        caller.request("POST", "/v1/models/guard:predict", body)
    wait_until(lambda: decoded)
    assert code_of(busy, images[:1]) == Code.OK
    caller.close()
    wait_until(lambda: metrics(busy).get("requests_total CANCELLED"))
    assert len(decoded) < 3000 and metrics(busy)["queue_bytes"] == 0


def test_stalled_uploads_block_neither_health_nor_answers(front, images, monkeypatch):
    monkeypatch.setattr(admission, "PATIENCE", 0.2)
    monkeypatch.setattr(rest_api, "STALL_SECONDS", 0.5)
    stalled, release = front(), threading.Event()
    host, port = stalled.rest_address.split(":")
    with grpc.insecure_channel(stalled.address) as channel, socket.create_connection((host, port), 30) as slow:
        try:
            calls = [channel.stream_unary(PREDICT).future(iter(release.wait, True)) for _ in range(80)]
            slow.sendall(b"POST /v1/models/guard:predict HTTP/1.1\r\nHost: guard\r\nContent-Length: 99\r\n\r\n{")
            assert is_healthy(stalled)
            with Client(stalled.address) as client:
                assert len(client.predict(images[:1])["class_id"]) == 1
            assert calls[0].code() == Code.UNAVAILABLE and b" 503 " in slow.recv(100)
        finally:
            release.set()


@pytest.mark.parametrize("finishes", [True, False])
def test_stopping_waits_for_accepted_requests_but_no_longer_than_its_grace(front, gate, images, finishes):
    stopping = front()
    with ThreadPoolExecutor() as pool:
        accepted = pool.submit(code_of, stopping, images[:1])
        wait_until(lambda: metrics(stopping)["queue_requests"] == 1)
        stopped = pool.submit(stopping.stop, 30 if finishes else 0)
        if finishes:
            wait_until(lambda: not is_healthy(stopping))
            assert code_of(stopping, images[:1]) == Code.UNAVAILABLE
            gate.set()
        stopped.result(30)
        assert accepted.result() == (Code.OK if finishes else Code.UNAVAILABLE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("{export} --port 70000", "65535"),
        ("{export} --rest-port -1", "65535"),
        ("{export} --upstream 127.0.0.1:70000", "65535"),
        ("{export} --upstream 127.0.0.1", "HOST:PORT"),
        ("{export} --history disk", "redis://"),
        ("{export} --history-ttl 5", "need --history"),
        ("--upstream {address} --port {port}", "in use"),
        ("--upstream {address} --port 0 --rest-port {port}", "in use"),
        ("--upstream {address} --history memory", "folder"),
        ("--port 0", "folder"),
        ("{export}/1/variables", "no exported guard"),
    ],
)
def test_the_command_names_a_bad_option(server, exported, capsys, options, message):
    values = {"export": exported, "address": server.address, "port": server.address.split(":")[1]}
    assert cli.main(["serve", *options.format(**values).split()]) == 2
    assert message in capsys.readouterr().err


def test_the_command_serves_on_loopback_and_stops_on_sigterm(server, exported, folder):
    options = ["--port", "0", "--rest-port", "0", "--history", "memory", "--upstream", server.address, "--json"]
    command = [sys.executable, "-m", "keras_advdetect_launcher", "serve", exported, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            facts = json.loads(process.stdout.readline())
            assert facts["address"].startswith("127.0.0.1:") and facts["rest_address"].startswith("127.0.0.1:")
            with grpc.insecure_channel(facts["address"]) as channel:
                request = get_model_status_pb2.GetModelStatusRequest(model_spec={"name": "guard"})
                answer = model_service_pb2_grpc.ModelServiceStub(channel).GetModelStatus(request, 10)
            (status,) = answer.model_version_status
            assert (status.version, status.state) == (1, status.AVAILABLE)
            script = ["sh", ROOT / "serving/rest_request.sh", facts["rest_address"], min((folder / "n7").iterdir())]
            assert json.loads(subprocess.check_output(script))["predictions"][0]["class_id"] == 7
        finally:
            process.send_signal(signal.SIGTERM)
        assert (process.wait(30), process.stderr.read()) == (0, b"")


def test_a_version_is_whole_new_and_without_details_unless_asked(guard, tmp_path, monkeypatch):
    (tmp_path / "4").mkdir()
    path = Path(kad.export(guard, tmp_path))
    card = json.loads((path / "assets.extra/card.json").read_text())
    assert (path.name, card["fpr"]) == ("5", 0.01)
    assert card["signatures"] == ["serving_default", "examples", "pictures", "input_spec"]
    assert "fitted_on" not in card
    assert sum(file.stat().st_size for file in path.rglob("*")) < 1.5 * 4 * guard.count_params()

    def fail_half_way(guard, path, details):
        path.mkdir()
        raise ZeroDivisionError

    monkeypatch.setattr(exporting, "_write", fail_half_way)
    with pytest.raises(ZeroDivisionError):
        kad.export(guard, tmp_path)
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["4", "5"]


def test_the_c_api_runs_the_export_and_survives_a_wrong_rank_and_a_cut_file(exported, guard, images):
    def ends(name, key):
        signature = saved.meta_graphs[0].signature_def[name]
        return signature.inputs[key].name, signature.outputs["reconstruction_error"].name

    saved = saved_model_pb2.SavedModel.FromString((exported / "1/saved_model.pb").read_bytes())
    file = as_png(images[0])
    calls = [
        *([*ends("serving_default", "images"), each.shape, each.ravel().tolist()] for each in (images[..., 0], images)),
        [*ends("pictures", "pictures"), [2], [b64(each)["b64"] for each in (file, file[:60])]],
    ]
    library = next(Path(tf.__file__).parent.glob("libtensorflow_cc.*"))
    command = [sys.executable, "-I", ROOT / "tests/c_api.py", library, exported / "1"]
    refused, errors, of_files = json.loads(subprocess.check_output(command, input=json.dumps(calls), text=True))
    assert refused == tf.errors.INVALID_ARGUMENT
    np.testing.assert_allclose(errors, guard.inspect(images)["reconstruction_error"], rtol=1e-3)
    np.testing.assert_allclose(of_files, [errors[0], 1e6], rtol=1e-3)


def test_the_deployment_files_agree_with_each_other(server, folder, monkeypatch, capsys):
    files = {file.name: file.read_text() for file in (ROOT / "serving").iterdir() if file.is_file()}
    config = text_format.Parse(files["models.config"], model_server_config_pb2.ModelServerConfig())
    (model,) = config.model_config_list.config
    for name in ("batching.config", "monitoring.config"):  # the wheel lacks these two protos, so this checks the syntax
        text_format.Parse(files[name], empty_pb2.Empty(), allow_unknown_field=True)
        assert f"/config/{name}" in files["Dockerfile"] + files["kubernetes.yaml"]
    assert f"COPY guard {model.base_path}" in files["Dockerfile"]
    assert f"max_batch_size {{ value: {MAX_ROWS} }}" in files["batching.config"]

    manifest = yaml.safe_load_all(files["kubernetes.yaml"])
    parts = {(part["kind"], part["metadata"]["name"]): part["spec"] for part in manifest}
    front, tf_serving = parts["Deployment", "guard"]["template"]["spec"]["containers"]
    entry_point = json.loads(files["front.Dockerfile"].rpartition("ENTRYPOINT")[2])
    args = parser().parse_args(entry_point[1:] + front["args"])
    assert args.model_name == model.name and f"--port={args.upstream.split(':')[1]}" in tf_serving["args"]
    assert ("Service", re.search(r"//(.*):", args.history)[1]) in parts
    # TF Serving batches only where no caller reaches it.
    assert "--enable_batching=true" in tf_serving["args"] and "enable_batching" not in files["Dockerfile"]
    assert parts["NetworkPolicy", "guard"]["ingress"] == [{"ports": [{"port": args.port}, {"port": args.rest_port}]}]

    monkeypatch.setattr(sys, "argv", ["", server.address, str(min((folder / "n7").iterdir()))])
    runpy.run_path(str(ROOT / "serving/grpc_request.py"))
    assert "class_id [7]" in capsys.readouterr().out
