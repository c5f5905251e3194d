"""The DNS cache's bookkeeping, and the names that pods have resolved."""
