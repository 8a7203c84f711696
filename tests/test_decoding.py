import numpy as np
import pytest
import tensorflow as tf

from keras_advdetect.data import InputSpec, Preprocessing, pictures, records
from keras_advdetect.serving.signatures import read_each, readers
from tests import picture_files as table

SIZE = (24, 20)


def spec_of(shape=(*SIZE, 3), bounds=(0, 255), bgr=False, **options):
    return InputSpec(shape, "float32", bounds, bgr, Preprocessing(**options))


def graph_of(spec):
    """For serialized examples, a dict from each row that the graph reads to its image."""
    read = tf.function(lambda rows: read_each(readers(spec)[1], rows, spec.shape), [tf.TensorSpec([None], tf.string)])
    return lambda rows: dict(zip(*(part.numpy() for part in read(tf.constant(rows, tf.string))), strict=True))


def example(file):
    return tf.train.Example(features={"feature": {"image": {"bytes_list": {"value": [file]}}}}).SerializeToString()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_graph_gives_pillows_pixels_or_refuses_the_file():
    spec = spec_of(bounds=(-1, 1), bgr=True, resize="crop", resize_to=30, background=(255, 128, 0))
    read, names = graph_of(spec), list(table.ALL)
    found = {names[row]: image for row, image in read([example(file) for file in table.ALL.values()]).items()}
    assert list(found) == list(table.COMMON)
    for name, image in found.items():
        np.testing.assert_allclose(image, pictures.model_input(table.ALL[name], spec), atol=1e-6, err_msg=name)

    # A picture that the pipeline has preprocessed is not cropped a second time.
    picture = pictures.load(table.PNG, spec.shape, spec.preprocessing)
    record = records.write(picture, 0, spec.preprocessing)
    np.testing.assert_allclose([read([record])[0], records.model_input(record, spec)], [found["PNG"]] * 2, atol=1e-6)
    assert read([b"\xff", b""]) == read([]) == {}
