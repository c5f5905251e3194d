"""What the tests that run inside the guest agree on."""

PORT = 8080
PATIENCE = 30  # seconds; emulation is tens of times slower than the machine
