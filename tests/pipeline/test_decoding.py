"""The table of files again, on TFX's TensorFlow 2.21, where decoding an animated WebP would abort the process."""

from tests.test_decoding import test_the_graph_gives_pillows_pixels_or_refuses_the_file  # noqa: F401
