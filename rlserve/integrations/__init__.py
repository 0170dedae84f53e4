"""Everything that knows verl or vLLM. Nothing here is imported until it is used."""
