"""The errors that reach a user as one message, without a traceback."""


class UserError(Exception):
    """Something the user can mend. The message gives the cause and the remedy."""
