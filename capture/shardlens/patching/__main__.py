"""Resolves the whole table of patches. `shardlens doctor` runs it and shows its last line."""

from shardlens.patching import resolution

if __name__ == "__main__":
    count = resolution.resolve_table()
    for loss in resolution.losses():
        print(loss.fields()["message"])
    if not resolution.losses():
        print(f"all {count} targets are in this torch")
