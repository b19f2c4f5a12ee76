"""How the simulation gives up without blaming the script."""


class SimulationLimit(BaseException):
    """Ends a run. It is no `Exception`, so that the script's own handlers let it pass."""

    def __init__(self, message: str, help: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.help = help


def wrong_world_size(asked: int, simulated: int) -> SimulationLimit:
    return SimulationLimit(
        f"the script asks for {asked} ranks, but the target has {simulated}",
        f"pass `--world-size {asked}`, or set `world-size = {asked}`",
    )
