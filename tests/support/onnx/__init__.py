"""What the tests of the ONNX importer share."""
