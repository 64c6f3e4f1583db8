"""The `gpucluster` command."""
