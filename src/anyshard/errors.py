"""The errors that anyshard raises on purpose."""


class AnyshardError(Exception):
    """A failure whose message says it all, so the command line prints it without a traceback."""

    exit_status = 1


class InputError(AnyshardError):
    """Bad flags, files or data. The message names the cause and the fix."""

    exit_status = 2


class DamagedCheckpointError(InputError):
    """A checkpoint's file is missing, cut short or altered. The message names the file."""


class TrainingError(AnyshardError):
    """The run cannot go on, through no fault of its input."""


class UnreadableFileError(InputError):
    """A file is there, but the system does not give its content. That is no sign of damage."""


class StoppedError(AnyshardError):
    """A stop signal has cut a validation or the user's code short."""


class StoreError(AnyshardError):
    """An object store has failed, or given no answer, for too long. That is no sign of damage."""


class StoreRefusedError(StoreError):
    """An object store refuses a request for good, as for wrong credentials or a missing bucket."""

    exit_status = 2
