"""A cluster of network namespaces, for `dpctl demo` and `dpctl lab`. The tests build on it too."""
