"""Keeps an error from holding the device's memory."""


def drop_tracebacks(error: BaseException) -> None:
    """Drops the tracebacks of an error and its causes, whose frames hold the activations of the pass that failed."""
    pending: list[BaseException | None] = [error]
    seen = set()
    while pending:
        if (each := pending.pop()) is not None and id(each) not in seen:
            seen.add(id(each))
            each.__traceback__ = None
            pending += [each.__cause__, each.__context__]
