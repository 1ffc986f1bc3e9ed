import functools
from dataclasses import replace

import pytest


@pytest.fixture(scope="module", autouse=True)
def faster_interpreter():
    """Triton's interpreter spends half of its time on two things that have no effect.

    It checks each integer operation for overflow, and drops the result unless it is debugging. And
    it patches `triton.language` at each call of a device function, though once a launch is enough.
    """
    from triton.runtime import interpreter

    builder, launch = interpreter.interpreter_builder, interpreter.GridExecutor.__call__
    patch_language = functools.cache(interpreter._patch_lang)

    def launch_afresh(*args, **options):
        patch_language.cache_clear()  # The previous launch undid its patches.
        return launch(*args, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
        patch.setattr(interpreter, "_patch_lang", patch_language)
        patch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
        yield
