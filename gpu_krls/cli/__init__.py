"""The gpu-krls command."""
