"""The exceptions, under the module name that PopTorch gives them."""


class Error(Exception):
    """Something that poptorch could not do. The message names the cause and the cure."""

    def __init__(self, message: str = "", type: str = "poptorch_error", location: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.type = type
        #: The line of the model's source, if one is at fault.
        self.location = location


class UnrecoverableError(Error):
    """An error after which the executor should not be used again."""


class RecoverableError(Error):
    """An error of the device that `recovery_action` cures."""

    def __init__(
        self, message: str = "", type: str = "poptorch_error", location: str = "", recovery_action: str = "IPU_RESET"
    ) -> None:
        super().__init__(message, type, location)
        #: One of IPU_RESET, LINK_RESET, PARTITION_RESET and FULL_RESET.
        self.recovery_action = recovery_action
