"""The moment from which ranks may differ. Until then one process can stand for them all.

Whatever tells a script its rank, or lets it change anything outside its process, first calls
`diverge`. What escapes that is found by `worker/siblings.py`, and the ranks then start apart.
"""

from __future__ import annotations

from collections.abc import Callable, Container

from shardlens.guard.hooks import TRUSTED, calling_package

_callbacks: list[Callable[[], None]] = []
_variables: Container[str] = ()


def on_divergence(callback: Callable[[], None], variables: Container[str]) -> None:
    """It is called once. `variables` are those of the environment that may name the rank."""
    global _variables
    _callbacks.append(callback)
    _variables = variables


def may_diverge() -> bool:
    return bool(_callbacks)


def diverge() -> None:
    """May return in several processes, each as another rank."""
    if _callbacks:
        _callbacks.pop()()


def diverge_unless_trusted() -> None:
    if may_diverge() and calling_package() not in TRUSTED:
        diverge()


def tells_rank(variable: object) -> bool:
    return may_diverge() and variable in _variables
