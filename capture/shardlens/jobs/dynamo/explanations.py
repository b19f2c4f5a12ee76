"""Takes apart the text with which Dynamo explains a graph break."""

from __future__ import annotations

import re
from typing import Any

from torch._dynamo import exc

_SECTION = re.compile(r"^\s*(Explanation|Hint|Developer debug context|For more details)\b:?", re.M)


def explain(message: str) -> dict[str, Any]:
    """The `id`, `title`, `reason`, `hints` and `url` of a `graph_break` fact."""
    # A break that follows from another repeats it first; the last one is what happened here.
    head, *rest = _SECTION.split(message.rpartition("***")[2])
    sections = list(zip(rest[::2], (" ".join(text.split()) for text in rest[1::2]), strict=True))
    lines = [line.strip() for line in head.splitlines() if line.strip()] or [""]
    title = lines[-1] if sections else lines[0]
    url = exc.get_gbid_documentation_link(title) or ""
    number = re.search(r"gb(\d+)\.html", url)
    return {
        "id": f"GB{number[1]}" if number else "",
        "title": title,
        "reason": next((text for name, text in sections if name == "Explanation"), title),
        "hints": [text for name, text in sections if name == "Hint"],
        "url": url,
    }
