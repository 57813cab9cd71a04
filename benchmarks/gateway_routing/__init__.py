"""How much of each prompt the engines have cached, through the gateway and through vllm-router."""
