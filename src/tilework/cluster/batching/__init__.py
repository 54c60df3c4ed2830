"""A file of prompts to a file of answers, in this process or on workers."""
