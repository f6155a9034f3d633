"""The parts that the architectures are put together from."""
