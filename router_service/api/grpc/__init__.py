"""kvrelay's own gRPC service, and what it shares with vLLM's."""
