"""The `gpucluster` program."""

import gc


def run() -> int:
    # Searching the libraries' objects for garbage, on import and on exit, slows a short run.
    gc.disable()
    from gpucluster.cli._main import main

    gc.freeze()
    gc.enable()
    try:
        return main()
    finally:
        gc.freeze()


if __name__ == "__main__":
    raise SystemExit(run())
