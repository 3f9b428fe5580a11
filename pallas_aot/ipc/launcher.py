"""The entry script that runs a pallas-aot module in another interpreter: `python launcher.py MODULE [PATH...]`.

That interpreter can import pallas_aot, but none of the packages that are installed next to it. The import path is
passed as arguments because the process's own workers would inherit PYTHONPATH.
"""

import importlib.util
import os
import sys

# The environment variable with extra import directories. Unlike PYTHONPATH, they are searched after site-packages.
EXTRA_IMPORT_PATH_VARIABLE = "PALLAS_AOT_EXTRA_IMPORT_PATH"


def main() -> None:
    """Set up `sys.path`, import pallas_aot from this file's location, and call `main` of the module in `sys.argv`."""
    module, *import_path = sys.argv[1:]
    script_directory = os.path.dirname(os.path.abspath(__file__))
    if import_path:
        sys.path[:] = import_path
    else:
        sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(script_directory)]
    extra_entries = os.environ.pop(EXTRA_IMPORT_PATH_VARIABLE, "").split(os.pathsep)
    sys.path += [os.path.abspath(entry) for entry in extra_entries if entry]
    package_file = os.path.join(os.path.dirname(script_directory), "__init__.py")
    spec = importlib.util.spec_from_file_location("pallas_aot", package_file)
    assert spec
    assert spec.loader
    sys.modules["pallas_aot"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["pallas_aot"])
    # Redirect stdout first, since an import may print, as torch_tpu's does.
    importlib.import_module("pallas_aot.ipc.channel").take_streams()
    importlib.import_module(module).main()


if __name__ == "__main__":
    # Python 3.11 to 3.13 allocate frames in chunks of 16 KiB, and map or unmap a chunk whenever a call crosses a chunk
    # boundary. Enlarging the frame of `main` makes Python allocate a chunk of 1 MiB, half of which is left for callees.
    # With JAX's deep stacks, that saves 4 to 30% of a build's CPU time on Python 3.13, and nothing on 3.14.
    if sys.version_info < (3, 14):
        main.__code__ = main.__code__.replace(co_stacksize=2**16)
    main()
