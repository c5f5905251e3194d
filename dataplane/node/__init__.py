"""What every backend shares: links, routes, sysctls and veths."""
