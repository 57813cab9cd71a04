"""What gpupoold knows of inference engines."""
