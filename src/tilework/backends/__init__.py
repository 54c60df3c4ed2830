"""Back ends. Nothing imports one: each registers itself through the `tilework.plugins` entry."""
