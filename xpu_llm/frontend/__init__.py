"""From a request to tokens and back, for the server and for `LLM`."""
