"""The GPU back end: OpenCL C, with inline PTX on NVIDIA."""
