"""The execution count of each cell's file. IPython 8 keeps it, and Colab's IPython 7 does not."""

from typing import Any


def keep_cell_numbers(shell: Any) -> None:
    """Give IPython 7's compiler the `format_code_name` of later releases."""
    compiler, history = shell.compile, shell.history_manager
    if hasattr(compiler, "format_code_name"):
        return
    earlier = enumerate(zip(history.input_hist_raw, history.input_hist_parsed, strict=False))
    counts = {compiler.get_code_name(raw, parsed, count): count for count, (raw, parsed) in earlier}
    plain_cache = compiler.cache

    def cache(transformed_code: str, number: int = 0, raw_code: str | None = None) -> str:
        file: str = plain_cache(transformed_code, number, raw_code)
        counts[file] = number
        return file

    def format_code_name(file: str) -> tuple[str, str] | None:
        return ("Cell", f"In[{counts[file]}]") if file in counts else None

    compiler.cache, compiler.format_code_name = cache, format_code_name
