"""Drawing rollouts from a vLLM server, and keeping its weights those of the policy."""
