"""Everything that depends on the insides of Keras or TensorFlow: graph walks, frozen graphs, tracing and batching."""
