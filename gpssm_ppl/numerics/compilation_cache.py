"""JAX's cache of compiled code on disk: switched on, bounded, and rid of half-written entries."""

from contextlib import suppress
from functools import cache
from pathlib import Path

import jax
from filelock import FileLock
from platformdirs import user_cache_path

CACHE_BYTES = 500_000_000


def enable_compilation_cache(folder: str | None = None) -> None:
    """Keep compiled code on disk, up to CACHE_BYTES, for this process and later ones.

    This changes JAX's global settings, so only the command line and workers call it unasked. A
    cache that JAX already has is kept. Call it before the first compilation.
    """
    with suppress(OSError, ImportError):  # a read-only home, or a changed JAX, costs only time
        if not compilation_folder():
            path = user_cache_path("gpssm_ppl") / "compiled" if folder is None else Path(folder)
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(path))
            jax.config.update("jax_compilation_cache_max_size", CACHE_BYTES)
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
        _mend(Path(compilation_folder()))


def compilation_folder() -> str:
    return jax.config.values["jax_compilation_cache_dir"] or ""


@cache
def _mend(folder: Path) -> None:
    """JAX writes an entry in place and then its access time. Killed between, it warns for ever."""
    from jax._src.compilation_cache import decompress_executable

    lock = FileLock(folder / ".lockfile", timeout=10)  # JAX's own
    listing, whole = folder / ".whole", []
    known = set(listing.read_text().split("\n")) if listing.exists() else set()
    for entry in folder.glob("*-cache"):
        used = entry.with_name(entry.name.removesuffix("cache") + "atime")
        with suppress(FileNotFoundError):  # another process may evict it
            line = f"{entry.name} {entry.stat().st_size}"
            if line not in known or not used.exists():
                with lock:
                    try:
                        decompress_executable(entry.read_bytes())
                    except Exception:  # each compressor has its own
                        entry.unlink()
                        used.unlink()
                        continue
                    used.touch()
            whole.append(line)
    listing.write_text("\n".join(whole))  # so that each entry is read once
