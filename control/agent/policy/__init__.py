"""Network policy, from the compiler's output to the backend and the pods' own tables."""
