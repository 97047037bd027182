"""The errors that callers may want to tell apart."""


class VLLMValidationError(ValueError):
    """A bad argument or request. `parameter` names the field at fault.

    With a `problem`, the message is the field's name and then that.
    """

    def __init__(
        self,
        message: str,
        *,
        parameter: str | None = None,
        value: object = None,
        problem: str | None = None,
    ) -> None:
        super().__init__(message)
        self.parameter = parameter
        self.value = value
        self.problem = problem

    def renamed(self, parameter: str) -> "VLLMValidationError":
        """The same error, for a caller who knows the field by another name."""
        message = str(self) if self.problem is None else f"{parameter} {self.problem}"
        return type(self)(message, parameter=parameter, value=self.value, problem=self.problem)


class PromptTooLongError(VLLMValidationError):
    """A prompt doesn't fit the model's context."""


class PluginError(ValueError):
    """A plugin that was asked for is missing, broken or claimed twice."""


class MissingPackageError(PluginError, ImportError):
    """One of our packages isn't installed."""


class CheckpointError(ValueError):
    """A checkpoint's files are missing or damaged, or don't fit its config."""


class NotEnoughMemoryError(ValueError):
    """The model and its cache don't fit on the device."""


class NumericalError(ArithmeticError):
    """The model's output for one request holds NaN or infinity."""

    def __init__(
        self,
        message: str = "The model's output for this request holds NaN or infinity. If its dtype is "
        "float16, use bfloat16 or float32. Otherwise check its weights, and any adapter's.",
    ) -> None:
        super().__init__(message)


class EngineDeadError(RuntimeError):
    """The engine was closed or has failed, and takes no more work."""


class EngineAsleepError(RuntimeError):
    """The engine takes no requests until `wake_up`."""

    def __init__(self, message: str = "The engine is asleep. Wake it up first.") -> None:
        super().__init__(message)


class WeightsUnavailableError(EngineAsleepError):
    """The weights were dropped, or are part-way through an update. The message says which."""
