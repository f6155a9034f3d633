"""Devices, their memory, and running schedules on them."""
