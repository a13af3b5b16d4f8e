"""TensorFlow: graphs with gradients and Keras models, read from their GraphDef."""
