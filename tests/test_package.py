import subprocess
import sys

import pytest

import tilework as tw


def test_importing_the_package_imports_no_library():
    script = """
import sys
before = set(sys.modules)
import tilework
new = set(sys.modules) - before
print(*sorted(name for name in new if name.partition(".")[0] not in sys.stdlib_module_names))
"""
    found = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert found.split() == ["tilework", "tilework.errors"]


def test_the_torch_back_end_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "tilework.torch", raising=False)
    with pytest.raises(tw.MissingPackageError, match=r'pip install "\.\[torch\]"'):
        import tilework.torch  # noqa: F401
