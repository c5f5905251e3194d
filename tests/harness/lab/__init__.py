"""The parts of the lab that only the tests and the benchmark use, so that the wheel does not carry them."""
