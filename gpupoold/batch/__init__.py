"""OpenAI's Batch API. It keeps requests on disk, and sends them to a gateway when there is room."""
