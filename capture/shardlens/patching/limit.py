"""How the simulation gives up without blaming the script."""

from __future__ import annotations

from typing import ClassVar


class SimulationLimit(BaseException):
    """Ends a run. It is no `Exception`, so that the script's own handlers let it pass."""

    met: ClassVar[list[SimulationLimit]] = []
    """A bare `except` stops even these, and what the script does then is not what a job would."""

    def __init__(self, message: str, help: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.help = help
        self.met.append(self)

    def dismiss(self) -> None:
        """The simulation has found another way."""
        self.met.remove(self)


def wrong_world_size(asked: int, simulated: int) -> SimulationLimit:
    return SimulationLimit(
        f"the script asks for {asked} ranks, but the target has {simulated}",
        f"pass `--world-size {asked}`, or set `world-size = {asked}`",
    )
