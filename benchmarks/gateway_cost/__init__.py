"""What the gateway adds to direct calls, beside vllm-router."""
