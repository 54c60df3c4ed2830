"""The functions of `tw`. Each module's `__all__` lists the names that it gives."""
