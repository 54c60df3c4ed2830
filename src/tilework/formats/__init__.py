"""Data as others hold it: hub folders, JSON configs, safetensors files and DLPack capsules."""
