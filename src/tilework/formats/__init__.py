"""Checkpoints as they are published: hub folders, JSON configs and safetensors files."""
