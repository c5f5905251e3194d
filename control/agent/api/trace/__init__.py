"""What would become of a new connection: the answer to `dpctl trace`."""
