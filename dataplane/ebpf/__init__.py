"""The eBPF backend, which loads the programs of bpf/ and fills their maps. Read `backend` first."""
