"""The garbage collector rests during a library's import, and is left as the script has set it."""

import gc
import sys
import weakref
from importlib import import_module

import pytest

from sweeper.hook.imports import ImportWatcher

SOURCE = "import gc\nwas_collecting = gc.isenabled()\n"


@pytest.fixture
def called(tmp_path, monkeypatch):
    """`a_library` and `own_code` can be imported. Returns the modules that the watcher has called back with."""
    (tmp_path / "a_library").mkdir()
    for name in ("a_library/__init__.py", "a_library/lazy.py", "own_code.py"):
        (tmp_path / name).write_text(SOURCE)
    (tmp_path / "a_library/broken.py").write_text("raise ImportError")
    called = []
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("sweeper.hook.imports.LIBRARIES", {"a_library"})
    monkeypatch.setattr(sys, "meta_path", [ImportWatcher({"a_library.lazy": called.append}), *sys.meta_path])
    yield called
    gc.enable()
    for name in ("a_library", "a_library.lazy", "own_code"):
        sys.modules.pop(name, None)


def test_only_a_librarys_modules_run_without_it(called):
    modules = [import_module(name) for name in ("a_library", "a_library.lazy", "own_code")]
    assert [module.was_collecting for module in modules] == [False, False, True]
    assert called == [modules[1]]


def test_it_works_again_after_a_failed_import(called):
    with pytest.raises(ImportError):
        import_module("a_library.broken")
    assert gc.isenabled()


def test_it_stays_off_if_the_script_has_switched_it_off(called):
    gc.disable()
    assert called == [import_module("a_library.lazy")]
    assert not gc.isenabled()


def test_a_librarys_objects_grow_old_although_python_3_12_has_frozen_its_immortals(called, monkeypatch):
    gc.unfreeze()
    monkeypatch.setattr(gc, "get_freeze_count", lambda: 375)
    scope = vars(import_module("a_library"))
    assert any(each is scope for each in gc.get_objects(generation=2))


@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_scripts_cycles_are_collected_unless_it_has_frozen_them(called, is_frozen):
    class Cycle:
        pass

    gc.unfreeze()
    cycle = Cycle()
    cycle.itself = cycle
    alive = weakref.ref(cycle)
    if is_frozen:
        gc.freeze()
    import_module("a_library")
    del cycle
    gc.collect()
    gc.unfreeze()
    assert (alive() is not None) == is_frozen
