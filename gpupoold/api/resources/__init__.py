"""The custom resources: GPUPool, InferenceWorkload and InferenceProfile."""
