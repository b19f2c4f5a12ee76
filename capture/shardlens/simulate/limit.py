"""How the simulation gives up without blaming the script."""


class SimulationLimit(BaseException):
    """Ends a run. It is no `Exception`, so that the script's own handlers let it pass."""

    def __init__(self, message: str, help: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.help = help
