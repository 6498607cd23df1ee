"""Tests of the device primitives, the kernel builder and the shipped packs."""
