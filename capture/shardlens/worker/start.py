"""The file that the server runs. Any Python must be able to parse it, to be told that it is old."""

import sys


def main():  # type: () -> None
    # Python put this folder first on the path, where its files would shadow the user's modules.
    if not getattr(sys.flags, "safe_path", False) and not getattr(sys.flags, "isolated", False):
        del sys.path[0]
    import json
    import os

    version = ".".join(str(part) for part in sys.version_info[:3])
    if tuple(sys.version_info) < (3, 11):
        message = sys.executable + " is Python " + version + ", but shardlens needs 3.11 or newer"
        advice = "name a newer interpreter that has torch, with --python or the `python` key"
        reply = {"type": "unusable", "message": message, "help": advice}
        sys.stdout.write("\n" + json.dumps(reply) + "\n")
        return

    import importlib.util

    # Loaded by its location: nothing on the path can take its place, and the path stays the user's.
    package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    spec = importlib.util.spec_from_file_location("shardlens", os.path.join(package, "__init__.py"))
    assert spec and spec.loader
    sys.modules["shardlens"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["shardlens"])

    from shardlens.worker import keeper

    keeper.main()


if __name__ == "__main__":
    main()
